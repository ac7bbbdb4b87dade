"""Each pass's effect as text. After a deliberate change, run with UPDATE_GOLDEN=1."""

import os
from pathlib import Path

import pytest

from shardwright.compiler import compile_program
from shardwright.ir.text import format_ir

GOLDEN = Path(__file__).parent / "golden"
PASSES = ["canonicalize", "fold", "tensor", "recompute", "overlap"]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    config = {
        "model": {"spec": str(GOLDEN / "model.sw")},
        "train": {"seq_len": 5, "micro_batch": 2},
        "out": str(tmp_path_factory.mktemp("golden")),
    }
    return compile_program(config).lowered.history


@pytest.mark.parametrize("name", PASSES)
def test_the_ir_after_a_pass(history, name):
    text, expected = format_ir(history[name], origins=False), GOLDEN / f"{name}.ir"
    if name == "overlap":
        text = text[text.index("micro_batches") :]
    if os.environ.get("UPDATE_GOLDEN"):
        expected.write_text(text)
    assert text == expected.read_text()
