"""`check`, the memory plan, the planner and the example, for a model with its own loss."""

from pathlib import Path

import pytest

from shardwright.compiler import compile_program
from shardwright.compiler.check.dry import dry_run
from shardwright.compiler.check.steps import check
from tests.check.conftest import Forked
from tests.custom.support import custom_case
from tests.memory.test_plan import peak_in_a_step
from tests.support.compiling import without_inductor
from tests.support.ranks import run_program

EXAMPLE = Path(__file__).parents[2] / "examples/vit/vit.yaml"


def test_check_agrees_and_finds_a_wrong_weight(tmp_path, out):
    custom_case(tmp_path, layers=2).compile(out, "dp=2 tp=2 eval.fraction=0.1")
    assert (fault := dry_run(out)) is None, str(fault)
    assert check(out, steps=1, device="cpu", launcher=Forked).fault is None
    blocks = out / "blocks.py"
    blocks.write_text(blocks.read_text().replace("    return weight\n", "    return weight + 1\n"))
    assert check(out, steps=1, device="cpu", launcher=Forked).fault is not None


def test_compiled_blocks_read_named_fields(tmp_path, out):
    with without_inductor():
        custom_case(tmp_path, layers=1).check(out, "backend.compile=true", strict=False)


def test_the_planner_lays_the_example_out_and_its_memory_is_as_planned(out):
    settings = "parallel.auto=true cluster.devices=2 train.steps=2 optimizer.warmup_steps=0"
    manifest = compile_program(EXAMPLE, [*settings.split(), f"out={out}"]).manifest
    ranks_in_a_stage = 2 // len(manifest["stages"])
    for rank, measured in run_program(out, around=peak_in_a_step, strict=False):
        planned = manifest["stages"][rank // ranks_in_a_stage]["resident_bytes"]
        assert planned == pytest.approx(measured, rel=0.05)
    assert "64 samples a step" in (out / "report.html").read_text()
