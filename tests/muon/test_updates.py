"""Sharded Muon makes the updates of `torch.optim.Muon`, and no rank repeats another's work."""

import importlib
import math
from collections import Counter
from itertools import chain

import pytest

from shardwright.compiler.check.dry import dry_run
from shardwright.ir import muon
from tests.muon.support import MUON, Replay, recording

OTHERWISE = (
    "optimizer.nesterov=false optimizer.momentum=0.8 optimizer.adjust_lr_fn=match_rms_adamw "
    "optimizer.ns_steps=3 optimizer.ns_coefficients=[3,-3.2,1.2] optimizer.muon_lr_scale=3"
)


@pytest.fixture(autouse=True)
def several_rounds(monkeypatch):
    monkeypatch.setattr(muon, "SMALL_LOT", 1)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", OTHERWISE),
        ("gpt2", "dp=2 tp=2 pp=2 zero=3"),  # a segmented qkv, stored as [in, out]
        ("llama", "tp=3 dp=2 zero=1 precision=bf16"),  # padded shards, joined siblings
        ("gpt2", "dp=4 zero=2 zero_group=2 optimizer=nvme params=nvme"),
    ],
)
def test_updates_are_torchs(model, layout, family, out):
    case = family(model)
    case.compile(out, MUON, layout)
    replay = Replay(case.module, out)
    taken = replay.follow(out)
    assert Counter(chain(*taken)) == {(name, 0): case.steps for name in replay.by_muon}
    assert all(taken)
    assert dry_run(out) is None


def test_a_checkpoint_goes_on_in_another_layout(family, tmp_path):
    case, run = family("llama"), ("--run-dir", tmp_path / "run")
    first, second = tmp_path / "first", tmp_path / "second"
    case.compile(first, MUON, "dp=2 zero=3 params=cpu")
    case.compile(second, MUON, "dp=2 tp=2 optimizer=cpu", strategy="replicate **.mlp")
    replay = Replay(case.module, first)
    replay.follow(first, *run, "--stop-after", 2)
    replay.follow(second, *run)


def test_a_step_that_is_not_finite_leaves_no_trace(family, out):
    def poisoning(train):
        optimizer = importlib.import_module("runtime.optimizer").Optimizer
        step = optimizer.step

        def poisoned(self, loss):
            if self.steps == 1 and self._mesh.rank == 1:
                for share in self._muon.momenta:
                    with share.grads.open("rw") as grads:
                        grads.fill_(math.inf)
            return step(self, loss)

        optimizer.step = poisoned
        steps, taken = recording(train)
        assert [step is None for step in steps] == [False, True, False]
        return steps, taken

    case = family("gpt2")
    case.compile(out, MUON, "dp=2 zero=2 precision=fp16 train.loss_scale.initial=256")
    Replay(case.module, out).follow(out, around=poisoning)
