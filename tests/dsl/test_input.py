"""The DSL as people write it, at its limits, and damaged at random."""

from pathlib import Path

import pytest
import torch

from shardwright.compiler.config import limits, load_configs
from shardwright.compiler.dsl import build_model
from shardwright.compiler.strategy import resolve_strategy
from shardwright.ir.diagnostics import UserError
from tests.dsl.helpers import EXAMPLE, build, resolve
from tests.support.fuzz import fuzz

ARGS = {"vocab": 11, "layers": 2, "hidden": 8, "heads": 2}


def test_words_in_any_case_and_counts_with_an_exponent():
    clean = "mesh dp=10, pp=2\nschedule gpipe\noffload optimizer to cpu"
    written = "mesh DP=1e1, pp=2\r\n\r\nschedule GPipe\r\noffload Optimizer to CPU"
    assert resolve(written) == resolve(clean)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = " + "(" * 999 + "1" + ")" * 999, "64 levels of nesting"),
        ("a = " + "-" * 9999 + "1", "nested too deeply"),
        ("a = Linear(1, 1) * 400 * 400", "200,000 modules and parameters"),
        ("a = 2 ** 1000; b = a * a; c = b * b", "`b` must be a number"),
    ],
    ids=["brackets", "signs", "layers", "squares"],
)
def test_limits(body, message):
    with pytest.raises(UserError, match=message):
        build(f"model M {{ {body}\nforward(i) {{ return i }} }}")


def test_a_pattern_has_a_limited_number_of_choices(monkeypatch):
    monkeypatch.setattr("shardwright.compiler.dsl.patterns.CHOICES", limits.Limit(9, "choices"))
    with pytest.raises(UserError, match="9 choices"):
        resolve("recompute blocks" + ".{**,**}" * 40)


def test_fuzzed_models_and_strategies():
    Path("net.sw").write_text(text := EXAMPLE.read_text())
    (loaded,) = load_configs({"model": {"spec": "net.sw", "args": ARGS}})

    def read(text):
        Path("net.sw").write_text(text)
        with torch.device("meta"):
            model = build_model("net.sw", ARGS)
            resolve_strategy(loaded, model)
            model(torch.empty(1, 4, dtype=torch.int64))

    read(text)
    assert 0.5 < fuzz(read, text, 150) < 1
