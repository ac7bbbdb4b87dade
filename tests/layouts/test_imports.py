"""A user's own kernel, exactly as docs/operators.md shows it."""

import importlib
import re
from pathlib import Path

import pytest

from shardwright.compiler import UserError, compile_program
from shardwright.compiler.imports import load_imports
from tests.support.oracle import assert_same, module_case, read_outcome
from tests.support.ranks import torchrun

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
OPERATOR = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
RULE = '"... d, ... d -> ... d"'
NET = """
import torch
from tests.support import nets

class Layer(nets.Mlp):
    def forward(self, x):
        hidden = self.up(self.norm(x))
        return x + self.down(torch.ops.LIBRARY.gated(hidden, hidden.cos()))

def Net():
    return nets.Stack(Layer, depth=2)
"""


def write_model(folder, library, edit=("", "")):
    """Each test has a library of its own, since torch never forgets an operator."""
    (folder / "my_ops.py").write_text(OPERATOR.replace("mylib", library).replace(*edit))
    (folder / f"{library}_net.py").write_text(NET.replace("LIBRARY", library))
    return {"module": {"_target_": f"{library}_net.Net"}, "imports": [str(folder / "my_ops.py")]}


def test_it_is_split_by_its_rule_and_runs_without_the_original_file(tmp_path, out, monkeypatch):
    model = write_model(tmp_path, "documented")
    load_imports(model["imports"])
    monkeypatch.syspath_prepend(tmp_path)
    case = module_case(tmp_path, importlib.import_module("documented_net").Net(), model)
    compiled = case.compile(out, "tp=2 sequence=true recompute=full")
    layer = compiled.lowered.program.graph.blocks["layer_recomputed"]
    assert {op.result.shape for op in layer.ops() if op.kind == "documented.gated"} == {(2, 12, 24)}

    (tmp_path / "my_ops.py").unlink()
    finished = torchrun(out)
    assert finished.returncode == 0, finished.stderr
    assert_same(read_outcome(out), case.reference(compiled.config), case.module)


@pytest.mark.parametrize(
    "library, edit, message",
    [
        ("too_few", (RULE, '"... d -> ... d"'), "here it is [1, 8, 48], [1, 8, 48] -> [1, 8, 48]"),
        ("wrong_rank", (RULE, '"a b, a b -> a b"'), "does not fit `wrong_rank::gated`"),
        ("crossed", (RULE, '"b s d, b d s -> b s d"'), "does not fit"),
        (
            "fixed",
            ("torch.empty_like(gate)", "gate.new_empty(1, 8, 48)"),
            "on split tensors it gives",
        ),
        ("typo", ('gated": ', 'gates": '), "names `typo::gates`, which is not an operator"),
        ("ours", ("import torch\n", "import torch\nimport shardwright\n"), "my_ops.py:3"),
        ("broken", ("import torch\n", "import torch\n1 / 0\n"), "ZeroDivisionError"),
        (
            "no_gradient",
            ("gated.register_autograd(", "dict.fromkeys([]) and print("),
            "gradient of",
        ),
    ],
)
def test_mistakes(tmp_path, monkeypatch, library, edit, message):
    monkeypatch.chdir(tmp_path)
    config = {"model": write_model(tmp_path, library, edit), "train": {"seq_len": 8}}
    with pytest.raises(UserError) as caught:
        compile_program(config, ["parallel.tp=2"])
    assert message in str(caught.value)


def test_an_operator_whose_file_is_not_listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write_model(tmp_path, "unlisted")
    load_imports(model.pop("imports"))
    with pytest.raises(UserError, match=r"(?s)unlisted::gated.*unlisted_net.py:8.*model.imports"):
        compile_program({"model": model})
