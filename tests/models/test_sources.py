"""Models from the user's own code and from the DSL."""

import subprocess
import sys

import pytest
import torch

from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.dsl import build_model
from shardwright.compiler.models import load_model
from shardwright.ir.diagnostics import UserError
from tests.models.support import (
    HEADER,
    assert_same_distribution,
    load_net,
    source_of,
    starting_state,
)

IDS = torch.zeros(2, 3, dtype=torch.int64, device="meta")
GPT = {"vocab": 101, "layers": 2, "hidden": 64, "heads": 4}


def load_returning(folder, result):
    forward = f"    def forward(self, ids):\n        x = self.a(ids)\n        return {result}\n"
    source = "import types\n" + source_of("self.a = nn.Embedding(5, 5)") + forward
    (folder / "nets.py").write_text(source)
    return load_model(ModelConfig(module={"_target_": "nets.Net"}), folder)


@pytest.mark.parametrize(
    "result", ["x", "x, None", "{'loss': 0, 'logits': x}", "types.SimpleNamespace(logits=x)"]
)
def test_logits_are_found_in_what_forward_returns(tmp_path, result):
    assert load_returning(tmp_path, result).forward(IDS).shape == (2, 3, 5)


def test_a_result_without_logits_is_refused(tmp_path):
    with pytest.raises(UserError, match="no logits in the `dict`"):
        load_returning(tmp_path, "{'scores': x}").forward(IDS)


def test_two_configs_keep_their_own_modules(tmp_path):
    models = []
    for width in (2, 3):
        folder = tmp_path / str(width)
        (folder / "parts").mkdir(parents=True)
        (folder / "parts" / "sizes.py").write_text(f"WIDTH = {width}")
        (folder / "late.py").write_text(f"COPIES = {width}")
        (folder / "nets.py").write_text(
            source_of("from parts.sizes import WIDTH\nself.a = nn.Embedding(5, WIDTH)")
            + "    def forward(self, ids):\n"
            + "        import late\n"
            + "        return self.a(ids).repeat(1, 1, late.COPIES)\n"
        )
        models.append(load_model(ModelConfig(module={"_target_": "nets.Net"}), folder))
    assert [model.forward(IDS).shape[-1] for model in models] == [4, 9]
    assert not {"nets", "parts", "late"} & set(sys.modules)


def test_a_namesake_that_the_caller_imported_is_neither_used_nor_lost(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    theirs = type(sys)("nets")
    theirs.__file__ = str(tmp_path / "other" / "nets.py")
    monkeypatch.setitem(sys.modules, "nets", theirs)
    assert list(load_net(tmp_path, "self.a = nn.Embedding(2, 2)").entries) == ["a.weight"]
    assert sys.modules["nets"] is theirs


def test_arguments_arrive_as_plain_values_and_may_be_modules(tmp_path):
    (tmp_path / "nets.py").write_text(
        f"{HEADER}def make(sizes, last):\n"
        "    assert type(sizes) is list\n"
        "    return nn.Sequential(nn.Linear(*sizes), last).half().eval()\n"
    )
    last = {"_target_": "torch.nn.LayerNorm", "normalized_shape": 3}
    config = ModelConfig(module={"_target_": "nets.make", "sizes": [2, 3], "last": last})
    model = load_model(config, tmp_path)
    assert list(model.entries) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert {each.dtype for each in model.module.parameters()} == {torch.float32}
    assert model.module.training


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("self.a = nn.Linear(2)", "cannot construct `nets.Net`: TypeError"),
        ("self.a = 1 / 0", "ZeroDivisionError"),
        ("self.a = torch.ones(2) + torch.ones(3)", "RuntimeError"),
        ("self.a = torch.randn(9000, 9000).sum().item()", "reads a tensor that needs"),
        ("self.a = = 1", "cannot import `nets.Net`: SyntaxError"),
    ],
)
def test_an_exception_points_at_the_users_line(tmp_path, line, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_net(tmp_path, line)
    [place] = refusal.value.locations
    assert (place.file, place.line, place.text.strip()) == (str(tmp_path / "nets.py"), 8, line)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"width": 3}, "no `_target_`"),
        ({"_target_": "nest.Net"}, "No module named 'nest'"),
        ({"_target_": "nets.Nett"}, "did you mean `nets.Net`"),
        ({"_target_": "nets.Net", "width": 3}, "unexpected keyword argument 'width'"),
        ({"_target_": "collections.OrderedDict"}, "not an `nn.Module`"),
    ],
)
def test_a_wrong_target_is_refused(tmp_path, module, message):
    (tmp_path / "nets.py").write_text(source_of("pass"))
    with pytest.raises(UserError, match=message) as refusal:
        load_model(ModelConfig(module=module), tmp_path)
    assert refusal.value.key.startswith("model.module")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("self.a = nn.LazyLinear(3)", "`a.weight` has no shape"),
        ("self.a = nn.Linear(2, 2)\nself.b = nn.Parameter(self.a.weight.data)", "same memory"),
    ],
)
def test_parameters_that_cannot_be_laid_out_are_refused(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        load_net(tmp_path, body)


def test_a_dsl_model_starts_as_it_does_in_plain_pytorch(tmp_path):
    state = starting_state(load_model(ModelConfig(spec="gpt", args=GPT), tmp_path), tmp_path)
    torch.manual_seed(0)
    for name, parameter in build_model("gpt", GPT).named_parameters():
        assert_same_distribution(state[name], parameter, name)


def test_a_dsl_model_does_not_import_transformers():
    script = (
        "import sys\n"
        "from shardwright.compiler.config.schema import ModelConfig\n"
        "from shardwright.compiler.models import load_model\n"
        f"load_model(ModelConfig(spec='gpt', args={GPT}), None)\n"
        "assert 'transformers' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
