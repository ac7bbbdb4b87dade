"""What a frozen weight costs, and how checkpoints keep it."""

import errno
import os
import shutil

import pytest
import torch

from shardwright.backends.runtime.checkpoint import CheckpointReader
from tests.support.oracle import read_outcome
from tests.support.probes import final_model
from tests.support.ranks import run_program


def frozen_of(case):
    return {name: p for name, p in case.module.named_parameters() if not p.requires_grad}


def assert_exact(weights, case):
    for name, expected in frozen_of(case).items():
        assert weights[name].dtype == torch.float32 and torch.equal(weights[name], expected), name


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


def test_checkpoints_share_their_frozen_weights_and_each_stands_alone(net, out, tmp_path):
    case, saved = net("FrozenBottom"), out / "run" / "checkpoints"
    case.compile(out, "dp=2 zero=3 precision=bf16 checkpoint.every=1")
    run_program(out, "--stop-after", "2")
    case.compile(out, "precision=bf16")
    run_program(out, "model.weights=/nowhere")
    assert sorted(os.listdir(saved)) == ["step-1", "step-2", "step-3"]
    assert [file.stat().st_nlink for file in saved.glob("step-3/frozen*")] == [3, 3]

    reader = CheckpointReader(shutil.copytree(saved / "step-3", tmp_path / "copy"))
    shutil.rmtree(out)
    assert_exact({name: reader.read(name) for name in reader.weights}, case)


def test_a_file_system_without_hard_links_gets_copies(net, out):
    def without_links(train):
        def refuse(*paths):
            raise OSError(errno.EPERM, "no links")

        os.link = refuse
        train()

    case = net("FrozenBottom")
    case.compile(out)
    run_program(out, around=without_links)
    assert_exact(read_outcome(out).weights, case)
