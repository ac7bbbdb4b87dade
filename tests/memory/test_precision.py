"""Master weights, fp32 sums and the loss scale."""

import importlib
import json
import math
import os

import pytest
import torch

from shardwright.backends.runtime.checkpoint import CheckpointReader, find_checkpoint
from shardwright.backends.runtime.loss_scale import LossScale
from shardwright.compiler import compile_program
from tests.support.oracle import overrides, read_outcome
from tests.support.ranks import RankFailure, run_program


def metrics(out):
    return [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]


def saved(out, step):
    reader = CheckpointReader(find_checkpoint(out / "run", step))
    return {name: reader.read(name) for name in reader.tensors}


def before_each_update(change):
    """An `around` that calls `change(step, shares)` on the trained shares."""

    def around(train):
        optimizer = importlib.import_module("runtime.optimizer").Optimizer
        step, scales = optimizer.step, []

        def changed(self, loss):
            change(self.steps + 1, [share for share in self._model.shares if share.grads])
            result = step(self, loss)
            scales.append(self.loss_scale and self.loss_scale.value.item())
            return result

        optimizer.step = changed
        train()
        return scales

    return around


@before_each_update
def overflow_in_step_2(step, shares):
    if step == 2 and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        with shares[0].grads.open("rw") as grads:
            grads[0] = math.inf


@pytest.mark.parametrize("layout", ["dp=2 pp=2 zero=3", "dp=2 zero=2 optimizer=nvme"])
def test_one_ranks_overflow_skips_the_step_on_all(family, out, layout):
    settings = "train.loss_scale.initial=1024 train.on_nonfinite=stop checkpoint.every=1"
    family("gpt2").compile(out, layout, "precision=fp16 optimizer.name=adamw", settings)
    assert {tuple(rank) for rank in run_program(out, around=overflow_in_step_2)} == {
        (1024, 512, 512)
    }
    assert [line.get("skipped", False) for line in metrics(out)] == [False, True, False]
    assert [line["loss_scale"] for line in metrics(out)] == [1024, 1024, 512]
    first, second, third = (saved(out, step) for step in (1, 2, 3))
    assert any(name.startswith("optimizer/") for name in first)
    assert all(first[name].equal(second[name]) for name in first)
    assert not first["transformer.wte.weight"].equal(third["transformer.wte.weight"])


def test_an_overflow_that_no_scale_can_cure_is_not_passed_over(family, out):
    settings = "train.loss_scale.initial=8 train.loss_scale.min=8 train.on_nonfinite=stop"
    family("gpt2").compile(out, "precision=fp16", settings)
    with pytest.raises(RankFailure, match="step 2 has loss"):
        run_program(out, around=overflow_in_step_2)


def test_a_scale_that_is_too_large_falls_and_survives_a_restart(family, out):
    case = family("llama")
    compiled = case.compile(out, "precision=fp16 train.loss_scale.initial=1e9 train.steps=20")
    run_program(out, "--stop-after", 3)
    run_program(out)
    lines = metrics(out)
    first = next(line for line in lines if not line.get("skipped"))
    assert 3 < first["step"] < 20
    assert first["loss_scale"] == 1e9 / 2 ** (first["step"] - 1)
    expected = case.reference(compiled.config).grad_norms
    assert 0.5 * min(expected) < first["grad_norm"] < 2 * max(expected), "the norm is unscaled"


@pytest.mark.parametrize(
    ("options", "overflows", "scales"),
    [
        ({}, "0010000", [8, 8, 4, 4, 4, 8, 8]),
        ({"hysteresis": 2}, "1110001", [8, 4, 2, 2, 2, 4, 4]),
        ({"min": 4}, "11", [4, 4]),
        ({"dynamic": False}, "1000", [8] * 4),
    ],
)
def test_the_scales_rule(options, overflows, scales):
    usual = {"initial": 8, "dynamic": True, "window": 3, "hysteresis": 1, "min": 1}
    scale, seen = LossScale(usual | options, torch.device("cpu")), []
    for overflow in overflows:
        scale.update(torch.tensor(float(overflow)))
        seen.append(scale.value.item())
    assert seen == scales


@pytest.mark.parametrize(
    "layout", ["dp=1", "dp=2 zero=1", "dp=2 zero=2", "dp=2 zero=3", "optimizer=cpu"]
)
def test_512_equal_gradients_add_up_exactly(out, tmp_path, layout):
    """A bf16 sum would stall after 256 of them."""
    (tmp_path / "tiny.sw").write_text(
        "model Tiny() {\n table = Embedding(4, 4)\n forward(ids) { return table(ids) }\n}"
    )
    (tmp_path / "zeros.bin").write_bytes(bytes(4096))
    conf = {
        "model": {"spec": str(tmp_path / "tiny.sw")},
        "data": {"path": str(tmp_path / "zeros.bin")},
    }

    def norm(batch, layout, out):
        settings = f"precision=bf16 train.seq_len=1 train.steps=1 train.global_batch={batch}"
        compile_program(conf | {"out": str(out)}, overrides(out, layout, settings))
        run_program(out, strict=False)
        return metrics(out)[0]["grad_norm"]

    ranks = 2 if "dp=2" in layout else 1
    assert norm(512 * ranks, layout, out) == pytest.approx(norm(1, "", tmp_path / "one"), rel=1e-6)


@pytest.mark.parametrize(
    "layout", ["dp=3 zero=3 train.global_batch=6", "dp=2 zero=1 optimizer=nvme"]
)
def test_decay_reaches_masters_of_matrices_alone(family, out, layout):
    @before_each_update
    def without_gradients(step, shares):
        for share in shares:
            with share.grads.open("w") as grads:
                grads.zero_()

    case = family("gpt2")
    decay = "optimizer.name=adamw optimizer.weight_decay=0.001 train.steps=1"
    case.compile(out, layout, "precision=bf16", decay)
    run_program(out, around=without_gradients)
    weights = read_outcome(out).weights
    for name, before in case.module.named_parameters():
        left = 1 - 0.1 * 0.001 * (before.ndim > 1)  # far less than bf16 can tell from 1
        torch.testing.assert_close(weights[name], before * left, rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", ["zero=0", "zero=1", "zero=3 optimizer=cpu params=nvme"])
def test_16_bit_reductions_only_round(family, tmp_path, layout):
    case, outcomes = family("llama"), []
    for wire in ("fp32", "bf16"):
        settings = f"dp=2 precision=bf16 train.reduce_precision={wire} train.steps=1"
        run_program(case.compile(tmp_path / wire, layout, settings).out)
        outcomes.append(read_outcome(tmp_path / wire).weights)
    for name, before in case.module.named_parameters():
        exact, rounded = (weights[name] - before for weights in outcomes)
        assert 0 < (rounded - exact).norm() < 2 * torch.finfo(torch.bfloat16).eps * exact.norm()


def test_offload_changes_no_bit_of_a_16_bit_run(family, tmp_path):
    case, outcomes = family("gpt2"), []
    for number, tiers in enumerate(
        ["", "optimizer=cpu", "params=cpu", "optimizer=nvme params=nvme"]
    ):
        out = case.compile(tmp_path / str(number), tiers, "precision=bf16 micro_batch=8").out
        run_program(out, "--stop-after", 1)
        run_program(out)
        outcomes.append(read_outcome(out).losses)
    assert outcomes[1:] == outcomes[:1] * 3
