"""Input as people write it, and input that is over a limit."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest

from shardwright.backends.runtime.settings import flatten, read_settings
from shardwright.compiler import compile_program
from shardwright.compiler.config import limits, load_configs
from shardwright.compiler.models import load_model
from shardwright.ir.diagnostics import UserError
from tests.support.families import tiny_config

GPT = "model: {spec: gpt, args: {layers: 1, hidden: 8, heads: 2}}\n"
CLEAN = """\
model: {spec: gpt}
train: {steps: 1000000000, precision: bf16, reduce_precision: bf16, seed: 9007199254740993}
optimizer: {name: adamw, lr: 0.0003, schedule: cosine}
memory: {recompute: none, budget: 80GB}
launch: {slurm: {time: "12:00:00"}}
"""


def config(conf, *overrides):
    return load_configs(conf, [*overrides, "out=out"])[0].config


def test_spellings_in_a_file_and_on_the_command_line(write):
    spelled = {
        "train.steps": "1e9",
        "train.precision": "BF16",
        "train.reduce_precision": "bfloat16",
        "train.seed": "9_007_199_254_740_993",
        "optimizer.name": "AdamW",
        "optimizer.lr": "3E-4",
        "optimizer.schedule": "Cosine",
        "memory.recompute": "None",
        "memory.budget": "80GB",
    }
    lines = ["\ufeffmodel: {spec: gpt}", "launch: {slurm: {time: 12:00:00}}"]
    for key, text in spelled.items():
        section, name = key.split(".")
        lines += [f"{section}:"] * (f"{section}:" not in lines) + ["", f"  {name}: {text} "]
    clean = config(write("clean.yaml", CLEAN))
    path = write("mes données/été 1.yaml")
    path.write_bytes("\r\n".join(lines).encode())
    assert config(path) == clean
    overrides = [f"{key}={text}\r" for key, text in spelled.items()]
    assert config({"model": {"spec": "gpt"}}, *overrides, "launch.slurm.time=12:00:00") == clean


def test_spellings_at_launch(write):
    settings = asdict(config(write("clean.yaml", CLEAN))) | {"compile_command": "compile"}
    write("settings.json", json.dumps(settings))
    overrides = {
        "train.steps=2e3\r": 2000,
        "train.precision=BF16": "bf16",
        "optimizer.schedule=Linear": "linear",
        "model.weights=1.10": str(Path("1.10").absolute()),
        "model.weights='l\\'Été 1'": str(Path("l'Été 1").absolute()),
    }
    for override, value in overrides.items():
        found = flatten(read_settings(Path.cwd(), [override]))[override.partition("=")[0]]
        assert (found, type(found)) == (value, type(value))


def test_steps_on_the_command_line_replace_a_files_epochs(write):
    path = write("m.yaml", GPT + "train: {epochs: 2}")
    assert config(path).train.epochs == 2
    assert config(path, "train.steps=5").train.epochs is None


def test_a_models_sizes_take_an_exponent():
    tiny_config("llama").save_pretrained("hf")
    for model in (
        {"spec": "gpt", "args": {"layers": 1e0, "hidden": 8, "heads": 2e0, "vocab": 1e3}},
        {"hf": "hf", "pretrained": False, "config": {"vocab_size": 1e3}},
        {"module": {"_target_": "torch.nn.Embedding", "num_embeddings": 1e3, "embedding_dim": 2}},
    ):
        module = load_model(config({"model": model}).model, Path.cwd()).module
        assert len(next(module.parameters())) == 1000


def doubling(line):
    return "model:\n args:\n  a0: &a0 x\n" + "".join(
        f"  a{n}: {line.replace('NEW', f'a{n}').replace('OLD', f'a{n - 1}')}\n"
        for n in range(1, 40)
    )


OVER = {
    "file": ("#" * 2**22 + "\n", [], "4,194,304 bytes"),
    "brackets": ("model: " + "[" * 5000, [], "64 levels"),
    "aliases": (doubling("&NEW [*OLD, *OLD]"), [], "100,000 values"),
    "references": (doubling("${.OLD}${model.args.OLD}"), [], "100,000 values"),
    "nested references": (GPT + "strategy: " + "${" * 999 + "}" * 999, [], "64 levels"),
    "override": (GPT, ["model.args.a=" + "[" * 999 + "]" * 999], "64 levels"),
    "key": (GPT, ["model.args" + ".a" * 999 + "=1"], "64 levels"),
    "layers": (GPT, ["model.args.layers=1e9"], "4,096 layers"),
    "hf layers": ("model: {hf: hf, config: {num_hidden_layers: 1e9}}", [], "4,096 layers"),
    "ranks": (GPT, ["parallel.dp=1e9"], "1,048,576 ranks"),
    "micro-batches": (GPT, ["train.global_batch=4e6"], "65,536 micro-batches"),
    "accumulation": (GPT, ["train.accumulation_steps=1e9"], "65,536 micro-batches"),
    "tokens": (GPT, ["train.seq_len=1e30"], "268,435,456 tokens"),
}


@pytest.mark.parametrize(("text", "overrides", "limit"), OVER.values(), ids=OVER)
def test_limits(write, text, overrides, limit):
    tiny_config("llama").save_pretrained("hf")
    with pytest.raises(UserError, match=f"over the limit of {limit}"):
        compile_program(write("m.yaml", text), overrides)


def test_a_sweep_and_a_constructor_are_stopped_at_their_limits(write, monkeypatch):
    keys = "steps", "seed"
    for sweep in (["range(1,1000000000)"], ["range(1,100)"] * 2):
        overrides = [f"train.{key}={each}" for key, each in zip(keys, sweep, strict=False)]
        with pytest.raises(UserError, match="4,096 runs"):
            load_configs("demo", overrides, multirun=True)
    monkeypatch.setattr("shardwright.compiler.models.load.MEMBERS", limits.Limit(50, "members"))
    write("deep.py", "from torch import nn\nnet = lambda: [nn.Linear(1, 1) for _ in range(10**9)]")
    with pytest.raises(UserError, match="50 members"):
        load_model(config({"model": {"module": {"_target_": "deep.net"}}}).model, Path.cwd())


def test_the_reference_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    stated = re.findall(r"^\|.*\| ([\d,]+ .*?) \|$", page, re.MULTILINE)
    known = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert sorted(stated) == sorted(f"{each.most:,} {each.unit}" for each in known)


def test_users_text_stays_text_in_a_program(write):
    text = "é \"\"\" ''' \\N{x} \nraise SystemExit # {0} %s"
    write(
        f"{text}/nets.py",
        f"""
        from torch import nn

        class Net(nn.Module):
            def __init__(self, e, **_):
                super().__init__()
                assert e == ['${{e}}']
                self.parts = nn.ModuleDict({{{text!r}: nn.Embedding(256, 256)}})

            def forward(self, ids):
                return self.parts[{text!r}](ids)
        """,
    )
    module = {"_target_": "nets.Net", "a": text, "b": "1e3", "c": "no", "d": "010", "e": ["\\${e}"]}
    conf = write(f"{text}/m.yaml", json.dumps({"model": {"module": module}}))
    compiled = compile_program(conf, ["out=out"])
    for source in compiled.out.rglob("*.py"):
        assert "\nraise SystemExit" not in source.read_text()
        compile(source.read_text(), source, "exec")
    assert config(compiled.out / "config.yaml").model == compiled.config.model
    assert f"parts.{text}.weight" in json.loads(Path("out/layout.json").read_text())["parameters"]
