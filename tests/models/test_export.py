import json

import pytest
import torch
from safetensors.torch import load_file

from shardwright.backends.runtime import checkpoint
from shardwright.backends.runtime.boxes import whole_box
from shardwright.backends.runtime.checkpoint.storage import Piece, write_pieces
from shardwright.compiler import compile_program
from shardwright.compiler import export as exporting
from shardwright.compiler.export import export
from shardwright.ir.diagnostics import UserError
from tests.data.support import save_tokenizer, write_bare
from tests.models.support import (
    load_huggingface,
    load_net,
    starting_state,
    tiny_huggingface,
    write_files,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NET = """
    self.a = nn.Embedding(5, 4)
    self.b = nn.Linear(4, 5)
    self.b.weight = self.a.weight
    self.register_buffer("count", torch.tensor(7))
"""


def save_step(model, run, step=1, scale=1):
    """Writes a checkpoint of the model's starting weights, times `scale`, and returns them."""
    state = starting_state(model, run.parent, seed=step)
    weights = {name: state[name] * scale for name in state if model.entries[name]["persistent"]}
    tensors = weights | {"moment": torch.ones(3)}
    pieces = [Piece(n, t.shape, [whole_box(t.shape)], t.flatten()) for n, t in tensors.items()]
    folder = run / "checkpoints" / f"step-{step}"
    write_pieces(folder, pieces, alone=True)
    entries = {name: {"aliases": model.entries[name]["aliases"]} for name in weights}
    record = {"version": checkpoint.VERSION, "step": step, "weights": entries}
    (folder / checkpoint.RECORD).write_text(json.dumps(record))
    write_files(model, run)
    return weights


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def open_export(folder):
    from transformers import AutoModelForCausalLM

    opened, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return opened


@pytest.fixture
def net(tmp_path):
    return load_net(tmp_path, NET)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gpt_neox", "mixtral"])
def test_from_pretrained_opens_an_export(tmp_path, family):
    tiny_huggingface(family).config.save_pretrained(tmp_path / "source")
    weights = save_step(load_huggingface(tmp_path / "source", pretrained=False), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "dest")
    assert load_file(tmp_path / "dest" / "model.safetensors").keys() == weights.keys()
    opened = open_export(tmp_path / "dest")
    torch.testing.assert_close(dict(opened.named_parameters()), weights, rtol=0, atol=0)
    again = starting_state(load_huggingface(tmp_path / "dest"), tmp_path)
    assert all(torch.equal(again[name], weights[name]) for name in weights)


def test_an_export_has_its_overrides_dtype_shards_and_tokenizer(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    source, dest = tmp_path / "source", tmp_path / "dest"
    plain = tiny_huggingface("llama", tie_word_embeddings=True)
    plain.generation_config.max_new_tokens = 17
    plain.save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hi").save_pretrained(source)
    model = load_huggingface(source, config={"num_hidden_layers": 1})
    assert model.tokenizer == str(source)
    weights = save_step(model, tmp_path / "run")
    source.rename(tmp_path / "gone")

    monkeypatch.setattr(exporting, "SHARD_BYTES", 30_000)
    export(tmp_path / "run", dest, dtype="bf16")

    index = json.loads((dest / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == 2 * sum(each.numel() for each in weights.values())
    opened = open_export(dest)
    expected = {name: tensor.bfloat16() for name, tensor in weights.items()}
    torch.testing.assert_close(dict(opened.named_parameters()), expected, rtol=0, atol=0)
    assert opened.config.use_cache
    assert opened.generation_config.max_new_tokens == 17
    tokenizer = AutoTokenizer.from_pretrained(dest)
    assert (tokenizer.encode("hello"), tokenizer.chat_template) == ([1], "hi")


def test_the_datas_tokenizer_is_exported_in_place_of_the_models(tmp_path, out):
    from transformers import AutoTokenizer, GenerationConfig

    base, instruct = tmp_path / "base", tmp_path / "instruct"
    tiny_huggingface("llama", num_hidden_layers=1, eos_token_id=2).save_pretrained(base)
    save_tokenizer(base, template="base")
    (base / "added_tokens.json").write_text('{"<stale>": 259}')
    save_tokenizer(instruct, template="instruct")
    data = {"path": write_bare(tmp_path / "a.bin", [1] * 99), "tokenizer": str(instruct)}
    compile_program({"model": {"hf": str(base)}, "data": data}, ["train.seq_len=4", f"out={out}"])
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    assert (tokenizer.chat_template, len(tokenizer)) == ("instruct", 259)
    assert GenerationConfig.from_pretrained(out / "model").eos_token_id == 0


def test_a_modules_export_starts_another_run(tmp_path, net):
    weights = save_step(net, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "dest")
    assert load_file(tmp_path / "dest/model.safetensors").keys() == {"a.weight", "b.bias", "count"}
    again = load_net(tmp_path, NET, weights=str(tmp_path / "dest"))
    torch.testing.assert_close(starting_state(again, tmp_path), weights, rtol=0, atol=0)


def test_the_newest_step_is_the_default_and_replaces_an_earlier_export(tmp_path, net):
    saved = {step: save_step(net, tmp_path / "run", step) for step in (9, 10)}
    (tmp_path / "train.py").touch()
    for asked, step in ((9, 9), (None, 10)):
        export(tmp_path, tmp_path / "dest", step=asked)
        torch.testing.assert_close(load_file(tmp_path / "dest/model.safetensors"), saved[step])
    with pytest.raises(UserError, match="9, 10"):
        export(tmp_path, tmp_path / "dest", step=3)


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors"])
@pytest.mark.parametrize("exported_before", [False, True])
def test_the_users_files_are_never_overwritten(tmp_path, net, name, exported_before):
    save_step(net, tmp_path / "run")
    dest = tmp_path / "dest"
    dest.mkdir()
    if exported_before:
        export(tmp_path / "run", dest)
    (dest / name).write_text("mine")
    before = contents(dest)
    with pytest.raises(UserError, match=name):
        export(tmp_path / "run", dest)
    assert contents(dest) == before


def test_a_failed_export_leaves_the_earlier_one(tmp_path, net):
    save_step(net, tmp_path / "run", scale=10**6)
    dest = tmp_path / "exports" / "dest"
    export(tmp_path / "run", dest)
    before = contents(dest)
    with pytest.raises(UserError, match="too large for fp16"):
        export(tmp_path / "run", dest, dtype="fp16")
    assert contents(dest) == before
    assert list(dest.parent.iterdir()) == [dest]


def test_a_run_without_a_checkpoint_or_a_model_is_refused(tmp_path, net):
    with pytest.raises(UserError, match="no checkpoint"):
        export(tmp_path, tmp_path / "dest")
    save_step(net, tmp_path / "run")
    (tmp_path / "run" / "model").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="description of the model"):
        export(tmp_path / "run", tmp_path / "dest")
    assert not (tmp_path / "dest").exists()
