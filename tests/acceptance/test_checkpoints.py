"""Checkpoints under every kill, and of layouts whose ranks hold the same boxes."""

import pytest

from tests.checkpoints.test_background import assert_survives_kills, snapshot_sizes
from tests.checkpoints.test_compiled import ADAMW
from tests.support.oracle import assert_same, read_outcome


def test_a_kill_before_each_change_of_two_saves_loses_no_checkpoint(tmp_path):
    assert_survives_kills(tmp_path, range(1, 24), dp=2)


@pytest.mark.parametrize("layout", ["dp=2 tp=2 pp=2", "dp=4 zero=1 zero_group=2 micro_batch=1"])
def test_replicas_write_each_box_once_and_within_the_plan(family, out, layout):
    case = family("gpt2")
    compiled = case.compile(out, layout, ADAMW, "checkpoint.every=1")
    sizes = snapshot_sizes(out)
    assert max(sizes) <= max(stage["snapshot_bytes"] for stage in compiled.manifest["stages"])
    assert sum(sizes) == pytest.approx(12 * compiled.manifest["parameters"], rel=0.05)
    assert_same(read_outcome(out), case.reference(compiled.config), case.module)
