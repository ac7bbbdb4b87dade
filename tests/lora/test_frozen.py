"""What a frozen weight costs."""

import pytest
import torch

from tests.lora.support import assert_exact
from tests.support.oracle import read_outcome
from tests.support.probes import final_model
from tests.support.ranks import run_program


def frozen_buckets(train):
    """For each, the share of it that the rank holds, and whether it has anything else."""
    return [
        (
            b.owned_weights.size / b.flat.size,
            b.masters is not b.owned_weights or b.owned_grads is not None,
        )
        for b in final_model(train).buckets
        if any(share.entry["role"] == "frozen" for share in b.shares)
        and b.owned_weights.dtype == torch.bfloat16
    ]


@pytest.mark.parametrize(
    ("layout", "share"), [("zero=2 optimizer=cpu", 1), ("zero=3", 0.5), ("zero=1 params=nvme", 0.5)]
)
def test_a_frozen_weight_is_held_once_and_saved_exactly(net, out, layout, share):
    case = net("PartlyFrozen")
    case.compile(out, f"dp=2 precision=bf16 {layout}")
    for held in run_program(out, around=frozen_buckets):
        assert set(held) == {(share, False)}
    assert_exact(read_outcome(out).weights, case)


def test_weights_that_stay_whole_are_never_sent(net, out):
    program = net("FrozenBottom").compile(out, "dp=2 pp=2 zero=2", strategy="cut before layers.3")
    first = (out / "stages" / "stage_0.py").read_text()
    assert "all_gather" not in first and "reduce" not in first and "_backward(" not in first
    memory = program.manifest["stages"][0]["memory"]
    assert memory["gradients"] == memory["optimizer"] == 0
