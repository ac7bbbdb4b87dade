"""Checkpoints of compiled programs, and the memory that the compiler plans for them."""

import pytest

from shardwright.ir.diagnostics import UserError
from tests.checkpoints.test_background import snapshot_sizes
from tests.support.oracle import assert_same, read_outcome

ADAMW = "optimizer.name=adamw optimizer.lr=1e-3 optimizer.eps=1e-4 optimizer.weight_decay=0.1"


def test_one_run_passes_through_three_layouts_within_the_planned_copy(family, tmp_path):
    case, run = family("gpt2"), tmp_path / "run"
    for step, layout in enumerate(["dp=2 tp=2 zero=3", "pp=3", ""], start=1):
        compiled = case.compile(tmp_path / str(step), layout, ADAMW, "checkpoint.every=1")
        sizes = snapshot_sizes(compiled.out, "--run-dir", run, "--stop-after", step)
        stages = compiled.manifest["stages"]
        each = len(sizes) // len(stages)
        for index, stage in enumerate(stages):
            most = max(sizes[index * each : (index + 1) * each])
            assert 0.6 * stage["snapshot_bytes"] < most <= stage["snapshot_bytes"]
            assert stage["host_bytes"] == stage["snapshot_bytes"]
            assert stage["resident_bytes"] == stage["peak_bytes"] + stage["snapshot_bytes"]
        assert sum(sizes) == pytest.approx(12 * compiled.manifest["parameters"], rel=0.05)
    assert_same(read_outcome(tmp_path), case.reference(compiled.config), case.module)


def test_the_host_budget_counts_the_copy_and_offloaded_state_has_none(family, out):
    case, saving = family("gpt2"), "checkpoint.every_minutes=5"
    with pytest.raises(UserError, match=r"above `memory\.host_budget`") as error:
        case.compile(out, saving, "memory.host_budget=1KB")
    assert "checkpoint.background=false" in error.value.help
    compiled = case.compile(out, saving, "optimizer=cpu")
    assert compiled.manifest["stages"][0]["snapshot_bytes"] == 0
    assert snapshot_sizes(out) == [None]


def test_keep_best_needs_evaluation(family, out):
    with pytest.raises(UserError, match="needs evaluation losses"):
        family("gpt2").compile(out, "checkpoint.keep_best=true")
