"""A rank reads any box of a starting tensor, and gets what every other layout would."""

import itertools
import json

import pytest
import torch
from safetensors.torch import save_file

from shardwright.backends.runtime import fresh
from shardwright.backends.runtime.errors import UsageError
from shardwright.ir.diagnostics import UserError
from tests.models.support import initial_weights, layout_entries, load_net, starting_state

VARIED = """
    self.table = nn.Embedding(301, 530, padding_idx=130)
    self.experts = nn.init.trunc_normal_(nn.Parameter(torch.empty(5, 70, 300)))
    self.long = nn.Parameter(torch.rand(70001).log())
    self.eye = nn.Parameter(torch.eye(300, 400))
    self.computed = nn.Parameter(torch.arange(35.).view(5, 7))
"""
TIED = """
    self.a = nn.Linear(3, 4)
    self.b = nn.Linear(3, 4, bias=False)
    self.b.weight = self.a.weight
    self.register_buffer("count", torch.tensor(7))
"""


def assemble(initial, name, entry, parts):
    whole = torch.full(entry["shape"], torch.nan)
    cuts = [[size * n // parts for n in range(parts + 1)] for size in entry["shape"]]
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        offsets, sizes = zip(*((start, stop - start) for start, stop in box), strict=True)
        whole[tuple(slice(*side) for side in box)] = initial.read(name, entry, offsets, sizes)
    return whole


def tied_state(**changes):
    state = {"a.weight": torch.arange(12.0).view(4, 3), "a.bias": torch.ones(4)} | changes
    return {name: tensor for name, tensor in state.items() if tensor is not None}


@pytest.mark.parametrize("parts", [2, 3, 7])
def test_boxes_add_up_to_the_same_tensor(tmp_path, parts):
    model = load_net(tmp_path, VARIED)
    whole, initial = starting_state(model, tmp_path), initial_weights(model, tmp_path)
    for name, entry in layout_entries(model).items():
        assert torch.equal(assemble(initial, name, entry, parts), whole[name]), name


def test_no_two_tiles_are_copies(tmp_path):
    model = load_net(tmp_path, "self.w = nn.Parameter(torch.randn(512, 1024))")
    rows = starting_state(model, tmp_path)["w"].view(-1, fresh.TILE_WIDTH)
    assert len(rows.unique(dim=0)) == len(rows)


@pytest.mark.parametrize("sizes", [(1000, 10**6 // 500), (10**6 // 500, 1000)])
def test_a_rank_draws_little_more_than_its_share(tmp_path, monkeypatch, sizes):
    drawn = []
    monkeypatch.setitem(fresh.FILLS, "normal", lambda values, *_: drawn.append(values.numel()))
    model = load_net(tmp_path, "self.w = nn.Parameter(torch.randn(10**6, 10**6))")
    part = initial_weights(model, tmp_path).read("w", layout_entries(model)["w"], (77, 999), sizes)
    assert part.numel() <= sum(drawn) < 1.4 * part.numel()


@pytest.mark.parametrize("form", ["file", "folder", "shards", "bin"])
def test_boxes_are_read_from_each_form_of_file(tmp_path, form):
    state = {name: tensor.bfloat16() for name, tensor in tied_state().items()}
    path = folder = tmp_path / "weights"
    folder.mkdir()
    if form == "bin":
        torch.save(state, folder / "pytorch_model.bin")
    elif form == "shards":
        for name, tensor in state.items():
            save_file({name: tensor}, folder / f"{name}.safetensors")
        index = {"weight_map": {name: f"{name}.safetensors" for name in state}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        save_file(state, folder / "model.safetensors")
        path = folder / "model.safetensors" if form == "file" else folder
    model = load_net(tmp_path, TIED, weights=str(path))
    entry = layout_entries(model)["a.weight"]
    weight = assemble(initial_weights(model, tmp_path), "a.weight", entry, 2)
    assert torch.equal(weight, tied_state()["a.weight"])


@pytest.mark.parametrize("names", [["a.weight"], ["b.weight"], ["a.weight", "b.weight"]])
def test_a_tied_weight_may_be_under_either_name_or_both(tmp_path, names):
    state = {name: torch.full([4, 3], 2.0) for name in names}
    save_file(state | {"a.bias": torch.ones(4), "count": torch.tensor(9)}, tmp_path / "w")
    model = load_net(tmp_path, TIED, weights=str(tmp_path / "w"))
    assert model.entries["a.weight"]["aliases"] == ["b.weight"]
    assert starting_state(model, tmp_path)["a.weight"].eq(2).all()
    assert model.buffer_values["count"] == starting_state(model, tmp_path)["count"] == 9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a.bias": None}, "lacks `a.bias`"),
        ({"a.bias": torch.ones(5)}, r"`a.bias` is \[5\] in .*, but \[4\] in the model"),
        ({"a.bias": torch.ones(4, dtype=torch.int8)}, "`a.bias` holds integers"),
        ({"b.weight": torch.zeros(4, 3)}, "ties `b.weight` to `a.weight`, but they differ"),
        ({"c.weight": torch.ones(1)}, "has `c.weight`, which the model does not"),
    ],
)
def test_weights_of_another_model_are_refused(tmp_path, changes, message):
    save_file(tied_state(**changes), tmp_path / "w")
    with pytest.raises(UserError, match=message) as refusal:
        load_net(tmp_path, TIED, weights=str(tmp_path / "w"))
    assert refusal.value.key == "model.weights"


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.json"])
def test_a_damaged_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text("not weights")
    with pytest.raises(UserError, match="cannot read the weights"):
        load_net(tmp_path, TIED, weights=str(tmp_path / name))


def test_weights_may_move_or_be_given_at_launch(tmp_path):
    save_file(tied_state(), tmp_path / "old")
    compiled_with = load_net(tmp_path, TIED, weights=str(tmp_path / "old"))
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(UsageError, match="old does not exist"):
        starting_state(compiled_with, tmp_path)
    for model in (compiled_with, load_net(tmp_path, TIED)):
        state = starting_state(model, tmp_path, weights=tmp_path / "new")
        torch.testing.assert_close(state, tied_state(count=torch.tensor(7)))


@pytest.mark.parametrize("bias", [None, torch.ones(5)])
def test_wrong_weights_at_launch_are_refused(tmp_path, bias):
    save_file(tied_state(**{"a.bias": bias}), tmp_path / "w")
    with pytest.raises(UsageError, match=r"`a\.bias`"):
        starting_state(load_net(tmp_path, TIED), tmp_path, weights=tmp_path / "w")
