"""Fresh weights are what the model's own constructor would have made."""

import pytest
import torch
from safetensors.torch import load, save_file

from shardwright.ir.diagnostics import UserError
from tests.models.support import (
    assert_same_distribution,
    load_net,
    plain_net,
    starting_state,
    tensors_of,
)

W = "self.w = nn.Parameter(torch.empty(300, 200))\n"

REPLAYED = {
    "linear": "self.a = nn.Linear(200, 300)",
    "embedding": "self.a = nn.Embedding(300, 200, padding_idx=7)",
    "convolution": "self.a = nn.Conv1d(100, 100, 3)",
    "encoder": "self.a = nn.TransformerEncoderLayer(128, 4, 256)",
    "lstm": "self.a = nn.LSTM(64, 64)",
    "scaled": "self.w = nn.Parameter(torch.randn(300, 200) * 0.02 + 1)",
    "scaled by a tensor": "self.w = nn.Parameter(torch.rand(300, 200) / torch.tensor(9.).sqrt())",
    "scaled in place": W + "nn.init.xavier_uniform_(self.w)\nself.w.data /= math.sqrt(8)",
    "data assigned": W + "self.w.data = torch.randn_like(self.w) * 3",
    "data copied": W + "self.w.data.copy_(torch.normal(1., 2., (300, 200)))",
    "legacy constructor": "self.w = nn.Parameter(torch.Tensor(300, 200).uniform_(-3, 1))",
    "truncated": W + "nn.init.trunc_normal_(self.w, mean=0.5, std=1, a=0, b=2)",
    "truncated far out": W + "nn.init.trunc_normal_(self.w, std=0.02)",
    "halves": W + "self.w.data[:100].normal_(5, 1)\nself.w.data[100:] = 0",
    "columns": W + "self.w.data.view(-1).normal_()\nself.w.data.t()[20:90] *= 0",
    "concatenated": "self.w = nn.Parameter(torch.cat([torch.rand(9, 99), torch.zeros(9, 50)], 1))",
    "transposed": "self.w = nn.Parameter(torch.rand(300, 200).t().contiguous().exp())",
    "on the cpu": "self.a = nn.Linear(200, 300, device='cpu').to('cpu').float()",
    "skipped first": "self.a = nn.utils.skip_init(nn.Linear, 200, 300)\nself.a.reset_parameters()",
}

EXACT = {
    "eye": W + "nn.init.eye_(self.w)",
    "eye scaled": "self.w = nn.Parameter(torch.eye(300) * 0.5)",
    "dirac": "self.w = nn.Parameter(torch.empty(4, 4, 3))\nnn.init.dirac_(self.w)",
    "scalar": "self.w = nn.Parameter(torch.ones([]) * math.log(14))",
    "log of arange": "self.w = nn.Parameter(torch.log(torch.arange(1., 17)).repeat(4, 1))",
    "from a list": "self.w = nn.Parameter(torch.tensor([1., 2.]))",
    "from numpy": W + "self.w.data = torch.from_numpy(np.ones((300, 200), 'float32')) * 2",
    "real and meta": "self.w = nn.Parameter(torch.tensor([1., 2.]))\nself.w.data += torch.ones(2)",
    "on a meta device": "x = torch.ones(2)\nself.w = nn.Parameter(x.new_tensor([3., 4.]) + x)",
    "rows by list": "self.w = nn.Parameter(torch.ones(4, 3))\nself.w.data[[0, 2]] = 5",
    "every other": "self.w = nn.Parameter(torch.ones(4, 6))\nself.w.data[:, ::2] = 5",
    "by mask": "x = torch.arange(6.)\nx[x > 3] = 0\nself.w = nn.Parameter(x[x > 1])",
    "own generator": W + "self.w.data.normal_(generator=torch.Generator().manual_seed(5))",
    "read back": """
        rates = torch.linspace(0, 1, 3)
        values = [*rates.tolist(), rates[1].item(), float(rates.sum()), rates.numpy()[2].item()]
        self.w = nn.Parameter(torch.tensor([*values, rates.max(), float(f"{rates[1]:.1f}")]))
    """,
    "buffers": """
        table = torch.zeros(20, 8)
        table[:, 0::2] = torch.sin(torch.arange(20).unsqueeze(1) * torch.arange(4))
        self.register_buffer("table", table.unsqueeze(0))
        self.register_buffer("mask", torch.ones(9, 9, dtype=torch.bool).tril(), persistent=False)
        self.norm = nn.BatchNorm1d(4)
    """,
}


@pytest.mark.parametrize("case", REPLAYED)
def test_a_recipe_draws_what_the_constructor_draws(tmp_path, case):
    model = load_net(tmp_path, REPLAYED[case])
    assert all("steps" in entry["init"] for entry in model.entries.values())
    state = starting_state(model, tmp_path)
    for name, plain in tensors_of(plain_net(tmp_path)).items():
        assert_same_distribution(state[name], plain, name)


@pytest.mark.parametrize("case", EXACT)
def test_deterministic_tensors_are_exact(tmp_path, case):
    model = load_net(tmp_path, EXACT[case])
    plain = tensors_of(plain_net(tmp_path))
    torch.testing.assert_close(starting_state(model, tmp_path), plain, rtol=0, atol=0)
    assert all(tensor.is_meta for tensor in tensors_of(model.module).values())


def test_layers_differ_unless_they_are_deep_copies(tmp_path):
    body = "self.a = nn.Linear(8, 8)\nself.b = nn.Linear(8, 8)\nself.c = copy.deepcopy(self.a)"
    state = starting_state(load_net(tmp_path, body), tmp_path)
    assert torch.equal(state["a.weight"], state["c.weight"])
    assert not torch.equal(state["a.weight"], state["b.weight"])


def test_fresh_weights_follow_the_seed_and_the_name_alone(tmp_path):
    alone = load_net(tmp_path, "self.b = nn.Linear(8, 8)")
    second = load_net(tmp_path, "self.a = nn.Linear(8, 8)\nself.b = nn.Linear(8, 8)")
    weight = starting_state(alone, tmp_path, seed=1)["b.weight"]
    assert torch.equal(weight, starting_state(second, tmp_path, seed=1)["b.weight"])
    assert not torch.equal(weight, starting_state(alone, tmp_path, seed=2)["b.weight"])


def test_an_orthogonal_matrix_is_computed_and_reported(tmp_path):
    body = W + "nn.init.orthogonal_(self.w)\nself.v = nn.Parameter(torch.randn(3))"
    model = load_net(tmp_path, body)
    w = starting_state(model, tmp_path)["w"]
    torch.testing.assert_close(w.T @ w, torch.eye(200))
    assert model.unseeded == ["w"]
    assert model.files == load_net(tmp_path, body).files


def test_tensors_made_from_the_same_numbers_stay_related(tmp_path):
    body = """
        self.a = nn.Parameter(torch.randn(6, 4))
        self.norm = nn.Parameter(self.a.norm(dim=1))
        self.b = nn.Parameter(torch.randn(6, 4))
        self.transposed = nn.Parameter(self.b.t().clone())
        self.c = nn.Parameter(torch.randn(6, 4))
        self.c.data /= self.c.abs().max().item()
    """
    state = starting_state(load_net(tmp_path, body), tmp_path)
    torch.testing.assert_close(state["norm"], state["a"].norm(dim=1))
    assert torch.equal(state["transposed"], state["b"].T)
    assert state["c"].abs().max() == 1


def test_equal_buffers_are_stored_once_and_attributes_become_buffers(tmp_path):
    body = """
        self.layers = nn.ModuleList(nn.Module() for _ in range(3))
        for layer in self.layers:
            layer.mask = torch.ones(5, 5).tril()
        self.scales = [torch.full([2], 3.)]
    """
    model = load_net(tmp_path, body)
    assert len(load(model.files["initial.safetensors"])) == 1
    assert model.entries["layers.2.mask"]["persistent"] is False
    assert torch.equal(model.buffer_values["layers.2.mask"], torch.ones(5, 5).tril())
    assert model.module.scales[0].tolist() == [3, 3]


def test_a_constructor_may_load_a_file(tmp_path):
    saved = torch.nn.Linear(4, 4)
    torch.save(saved.state_dict(), tmp_path / "a.pt")
    body = (
        f"self.a = nn.Linear(4, 4)\nself.a.load_state_dict(torch.load({str(tmp_path)!r}+'/a.pt'))"
    )
    assert torch.equal(starting_state(load_net(tmp_path, body), tmp_path)["a.weight"], saved.weight)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (W, "`w` is never initialised"),
        (W + "self.w.data[1:].normal_()", "`w` is never initialised"),
        (W + "self.w.data[::2].normal_()", "`w` is never initialised"),
        (W + "self.w.data.mul_(2)", "`w` is never initialised"),
        (
            "self.w = nn.init.orthogonal_(nn.Parameter(torch.empty(9000, 9000)))",
            "cannot reproduce how `w` is initialised",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, body, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_net(tmp_path, body)
    assert "model.weights" in refusal.value.help


def test_weights_from_a_file_need_no_recipe(tmp_path):
    save_file({"w": torch.ones(300, 200)}, tmp_path / "w.safetensors")
    model = load_net(tmp_path, W, weights=str(tmp_path / "w.safetensors"))
    assert starting_state(model, tmp_path)["w"].eq(1).all()


def test_loading_leaves_the_global_generator_alone(tmp_path):
    before = torch.get_rng_state()
    load_net(tmp_path, "torch.manual_seed(9)\nself.register_buffer('b', torch.randn(4))")
    assert torch.equal(torch.get_rng_state(), before)
