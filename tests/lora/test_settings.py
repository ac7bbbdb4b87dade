"""What `model.lora`, `model.freeze` and their statements name, and what is refused."""

from dataclasses import replace

import pytest
import torch.nn.functional as F
from torch import nn

from shardwright.compiler import compile_program
from shardwright.compiler.config import load_configs
from shardwright.compiler.tuning import load_tuned
from shardwright.ir.diagnostics import UserError
from tests.lora.support import adapted, roles
from tests.support.nets import Stack
from tests.support.oracle import module_case


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Respelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Odd(Stack):
    def __init__(self):
        super().__init__(depth=2)
        self.doubling, self.respelt, self.bypassed = (
            kind(24, 24) for kind in (Doubling, Respelt, nn.Linear)
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(24, 24))

    def forward(self, ids):
        return self.head(F.linear(self.respelt(self.embed(ids)), self.bypassed.weight))


@pytest.fixture
def configure(tmp_path):
    def conf(statements=None, **model):
        conf = {"model": {"module": {"_target_": f"{__name__}.Odd"}, **model}}
        if statements:
            (tmp_path / "plan.sw").write_text(f"strategy {{ {statements} }}")
            conf["strategy"] = str(tmp_path / "plan.sw")
        return conf

    return conf


def tuned(conf, *overrides):
    (loaded,) = load_configs(conf, overrides)
    model, tuning = load_tuned(loaded)
    return dict(model.module.named_parameters()), tuning


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("embed", ["embed.weight"]),
        ("head.*", ["head.weight", "head.bias"]),
        ("*.norm.bias", ["layers.0.norm.bias", "layers.1.norm.bias"]),
        ("up.weight", ["layers.0.up.weight", "layers.1.up.weight"]),
        ("layers.[1-9].down", ["layers.1.down.weight", "layers.1.down.bias"]),
    ],
)
def test_a_pattern_names_parameters_or_modules(configure, pattern, expected):
    parameters, _ = tuned(configure(freeze=[pattern]))
    assert [name for name, each in parameters.items() if not each.requires_grad] == expected


def test_the_command_line_wins_over_a_statement_key_by_key(configure):
    conf = configure("lora layers.*.up, respelt rank 2 alpha 6; freeze layers.0.up.lora_A")
    parameters, tuning = tuned(conf, "model.lora.rank=4")
    assert (tuning.lora.rank, tuning.lora.alpha) == (4, 6)
    trained = [name.removesuffix(".weight") for name, p in parameters.items() if p.requires_grad]
    layers = ["layers.0.up.lora_B", "layers.1.up.lora_A", "layers.1.up.lora_B"]
    assert trained == [*layers, "respelt.lora_A", "respelt.lora_B"]
    parameters, _ = tuned(conf, "model.lora=null", "model.freeze=[]")
    assert all(p.requires_grad and "lora" not in name for name, p in parameters.items())


@pytest.mark.parametrize(
    ("statements", "model", "message"),
    [
        (None, {"freeze": ["emebd"]}, "`emebd` matches no parameter"),
        (None, {"freeze": ["*"]}, "every parameter is frozen"),
        (None, {"lora": {"rnak": 2}}, "unknown key `model.lora.rnak`"),
        (None, {"lora": {"rank": 0}}, "`model.lora.rank` must be at least 1"),
        (None, {"lora": {"targets": []}}, "no linear layer gets an adapter"),
        (None, {"lora": {"targets": ["embed"]}}, "`embed` matches no linear layer"),
        (None, {"lora": {"targets": ["doubling"]}}, "`doubling` cannot have an adapter"),
        (None, {"lora": {"targets": ["normed"]}}, "`normed` cannot have an adapter"),
        (None, {"lora": {"targets": ["bypassed"]}}, "uses `bypassed.weight` without calling"),
        ("lora embed", {}, "there is no linear layer in `embed`"),
        ("lora head dropout 1", {}, "the dropout must be at least 0 and below 1"),
        ("freeze head.wieght", {}, "`head.wieght` is not in the model"),
        ("lora head rank 2", {"lora": {"rank": 4}}, "`model.lora.rank` is set to 4 and to 2"),
        ("lora head", {"lora": {"targets": ["up"]}}, "disagree on what to adapt"),
        ("freeze head", {"freeze": ["embed"]}, "disagree on what to freeze"),
    ],
)
def test_refusals(configure, out, statements, model, message):
    with pytest.raises(UserError, match=message):
        compile_program(configure(statements, **model), [f"out={out}"])
    assert not out.exists()


@pytest.mark.parametrize("strategy", [None, "lora layers.{1..3} alpha 12; freeze *.1.up.lora_A"])
def test_the_recorded_strategy_compiles_to_the_same_program(net, out, tmp_path, strategy):
    case, again = net("Stack"), tmp_path / "again"
    if not strategy:
        case = adapted(case, targets=["layers.[1-3]"])
    settings = "tp=2 " + ("model.lora.rank=3" if strategy else "model.freeze=[1.up.lora_A]")
    case.compile(out, settings, strategy=strategy)
    recorded = (out / "strategy.sw").read_text()
    assert (
        "lora layers.{1..3}.{up, down} rank 3 alpha 12\n  freeze layers.1.up.lora_A\n" in recorded
    )
    compile_program(out / "config.yaml", [f"strategy={out / 'strategy.sw'}", f"out={again}"])
    for name in ("blocks.py", "layout.json", "strategy.sw"):
        assert (again / name).read_text() == (out / name).read_text()


def test_freezing_matches_the_plain_model_and_moves_the_cut(tmp_path, out):
    module, model = Stack(depth=8), {"module": {"_target_": "tests.support.nets.Stack", "depth": 8}}
    case = module_case(tmp_path, module, model)
    whole = case.compile(out, "pp=2")
    for name, parameter in module.named_parameters():
        parameter.requires_grad = name.startswith(("layers.6", "layers.7", "head"))
    case = replace(case, model={**case.model, "freeze": ["embed", "layers.[0-5]"]})
    frozen = case.check(out, "pp=2")
    assert roles(out)["layers.5.up.weight"] == "frozen"
    assert whole.lowered.strategy.cuts < frozen.lowered.strategy.cuts

    tokens, matrix, head = 8 * 12, 24 * 48, 24 * 101
    assert whole.manifest["model_flops"] == 2 * tokens * 3 * (16 * matrix + head)
    assert frozen.manifest["model_flops"] == 2 * tokens * (12 * matrix + 3 * (4 * matrix + head))
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    assert frozen.manifest["trained_parameters"] == trained
