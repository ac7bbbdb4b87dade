"""Programs against the plain model on the CPU. Each run also fails on an unplanned host sync."""

import json

import pytest

from tests.experts.support import mixture_case
from tests.gpu import inside
from tests.gpu.programs import PLANNED_LAYOUTS, compile_planned
from tests.gpu.transports import SHARED_GLOO, SHARED_NCCL
from tests.precision.test_accuracy import SCALE, assert_as_near, errors, plain_gradients
from tests.support.oracle import MASKED, assert_same, read_outcome
from tests.support.ranks import LOOPBACK, torchrun

ADAMW = "optimizer.name=adamw optimizer.lr=1e-3 optimizer.eps=1e-3 train.grad_clip=0.5"
"""A large `eps` keeps the rounding in a gradient that is truly zero from becoming an update."""


def assert_trains_alike(rig, case, out, layout, transport=None):
    config = rig.compile(case, out, layout).config
    rig.train(out, transport=transport)
    assert_same(read_outcome(out), case.reference(config), case.module)


def test_torchrun_trains_saves_and_resumes(rig, family, out):
    """As a user starts it, with nothing patched."""
    case, layout = family("llama"), f"dp={min(rig.gpus, 2)} {ADAMW} checkpoint.every=1"
    config = rig.compile(case, out, layout, "monitor.profile_steps=[2]").config
    for argv in (["--stop-after", 2], []):
        env = {"NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_IB_DISABLE": "1"}
        done = torchrun(out, "--device", rig.kind, *argv, env=env, timeout=rig.seconds())
        assert done.returncode == 0, done.stderr
    assert_same(read_outcome(out), case.reference(config), case.module)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt2", "recompute=full loss_chunk=5 z_loss=0.1 optimizer.momentum=0.9"),
        ("bloom", "debug.detect_nan=true debug.watch=[*.mlp] optimizer.count_skipped=false"),
        ("llama", f"{ADAMW} optimizer=cpu params=cpu activations=cpu"),
        ("gpt2", f"{ADAMW} params=nvme activations=nvme"),
    ],
)
def test_one_rank(rig, family, out, name, layout):
    assert_trains_alike(rig, family(name), out, layout)


def test_masked_documents(rig, family, tmp_path, out):
    assert_trains_alike(rig, family("llama").as_documents(tmp_path), out, MASKED)


@pytest.mark.parametrize(
    ("name", "changes", "precision", "layout"),
    [
        ("llama", {"head_dim": 64}, "bf16", "recompute=selective"),
        ("gpt2", {}, "fp16", f"train.loss_scale.initial={SCALE}"),
    ],
)
def test_16_bit_gradients_are_as_near_as_autocasts(
    rig, family, out, name, changes, precision, layout
):
    case = family(name, **changes)
    rig.compile(case, out, layout, f"precision={precision} train.steps=1 optimizer.lr=1")
    rig.train(out)
    weights, exact = read_outcome(out).weights, plain_gradients(case, "fp32")
    found = {name: p.detach() - weights[name] for name, p in case.module.named_parameters()}
    assert_as_near(errors(found, exact), errors(plain_gradients(case, precision), exact), exact)


def test_recompute_replays_dropout_in_a_run_that_evaluates(rig, family, tmp_path):
    case = family("gpt2", attn_pdrop=0.2, resid_pdrop=0.2)
    for recompute in ("none", "full"):
        out = tmp_path / recompute
        rig.compile(case, out, f"recompute={recompute} eval.path={case.folder}/tokens.bin")
        rig.train(out)
    assert_same(read_outcome(tmp_path / "full"), read_outcome(tmp_path / "none"), case.module)
    last = [
        (tmp_path / n / "run/metrics.jsonl").read_text().splitlines()[-1] for n in ("none", "full")
    ]
    without, with_recompute = (json.loads(line)["eval_loss"] for line in last)
    assert with_recompute == pytest.approx(without, rel=2e-5)


def test_a_host_sync_in_a_step_is_found(rig, family, out):
    rig.compile(family("llama"), out, "train.steps=1")
    with (out / "stages/__init__.py").open("a") as file:
        file.write(
            "def sabotaged(self, batch, step=STAGES[0].step):\n"
            "    batch[0].ids.sum().item()\n"
            "    return step(self, batch)\n"
            "STAGES[0].step = sabotaged\n"
        )
    with pytest.raises(AssertionError, match=r"(?s)host sync on rank 0.*in sabotaged"):
        rig.train(out)


@pytest.mark.parametrize("layout", PLANNED_LAYOUTS)
def test_the_allocators_peak_is_within_5_percent_of_the_plan(rig, out, layout):
    rig.need(layout)
    [(measured, planned)] = rig.call(inside.peak_bytes, compile_planned(out, layout, rig.kind))
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("transport", [SHARED_NCCL, SHARED_GLOO])
def test_ranks_that_share_one_gpu(rig, family, out, transport):
    if rig.gpus > 1:
        pytest.skip("ranks have GPUs of their own")
    if fault := rig.fault_of(transport):
        pytest.skip(fault)
    assert_trains_alike(rig, family("llama"), out, f"dp=2 zero=1 {ADAMW}", transport)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gpt2", "dp=2"),
        ("llama", "dp=2 zero=2 optimizer=cpu"),
        ("llama", "dp=2 zero=3 recompute=full"),
        ("gpt2", "tp=2 sequence=true"),
        ("gpt2", "pp=2 schedule=zbv"),
        ("llama", "tp=2 pp=2"),
        ("llama", "cp=2 zero=1"),  # an all-to-all over heads
        ("llama", "cp=4"),  # the ring
    ],
)
def test_several_ranks(rig, family, out, name, layout):
    assert_trains_alike(rig, family(name), out, layout)


@pytest.mark.parametrize("layout", ["dp=1", "dp=2 ep=2"])
def test_experts(rig, tmp_path, out, layout):
    assert_trains_alike(rig, mixture_case(tmp_path, "mixtral"), out, f"{layout} balance_loss=0.5")
