"""Experts that are dealt out to ranks train as the plain model's do."""

import json

import pytest
import torch
from safetensors.torch import load_file

from shardwright.compiler.check.dry import dry_run
from shardwright.compiler.export import export
from shardwright.passes.schedule.orders import SCHEDULES
from tests.checkpoints.test_compiled import ADAMW
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import run_program

thorough = pytest.mark.thorough


def check(case, out, *settings, **options):
    compiled = case.check(out, *settings, **options)
    assert dry_run(out) is None
    return compiled


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "dp=2 ep=2"),
        ("mixtral", "dp=2 ep=2 tp=2 pp=2 sequence=true zero=3 schedule=zero_bubble"),
        pytest.param("gpt_oss", "dp=2 ep=2 tp=2 zero=2 debug.detect_nan=true", marks=thorough),
        pytest.param("qwen2_moe", "dp=4 ep=4 activations=cpu recompute=selective", marks=thorough),
        pytest.param("qwen3_moe", "dp=4 ep=2 zero=3 params=cpu optimizer=nvme", marks=thorough),
    ],
)
def test_transformers_mixtures(mixture, out, family, layout):
    check(mixture(family), out, layout)


@pytest.mark.parametrize(
    "layout",
    [
        "dp=4 ep=2 zero=3 recompute=full train.grad_clip=0.1 monitor.drift_every=1",
        "dp=2 ep=2 tp=2 optimizer=cpu activations=cpu debug.detect_nan=true",
    ],
)
def test_a_rank_whose_experts_get_no_tokens(steered, out, layout):
    case = steered(used=2, width=23)
    check(case, out, layout)
    before, after = case.module.layers[0].experts.down_proj, read_outcome(out).weights
    moved = (after["layers.0.experts.down_proj"] != before).flatten(1).any(1)
    assert moved.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    "layout",
    [
        "dp=8 ep=2 zero=2 zero_group=4 micro_batch=1 monitor.drift_every=1",
        *(pytest.param(f"dp=4 ep=2 zero={zero}", marks=thorough) for zero in range(3)),
        pytest.param("dp=4 ep=2 zero=3 zero_group=2 params=cpu", marks=thorough),
        *(pytest.param(f"dp=2 ep=2 pp=2 schedule={each}", marks=thorough) for each in SCHEDULES),
    ],
)
def test_three_experts_on_two_ranks(steered, out, layout):
    check(steered(experts=3, used=3), out, layout)


@thorough
def test_whole_experts_under_sequence_parallelism(steered, out):
    layout = "dp=4 ep=2 tp=2 sequence=true zero=1"
    check(steered(), out, layout, strategy="replicate layers.*.experts")


def test_a_run_passes_through_three_sizes_of_ep_and_is_exported(steered, tmp_path):
    case = steered()
    for step, layout in enumerate(["dp=4 ep=2 zero=1", "dp=4 ep=4", "dp=1"], start=1):
        compiled = case.compile(tmp_path / str(step), layout, ADAMW)
        run_program(compiled.out, "--run-dir", tmp_path / "run", "--stop-after", step, strict=False)
        if step == 2:
            export(tmp_path / "run", tmp_path / "export")
            exported = load_file(tmp_path / "export/model.safetensors")
            torch.testing.assert_close(exported, read_outcome(tmp_path).weights, rtol=0, atol=0)
    assert_same(read_outcome(tmp_path), case.reference(compiled.config), case.module)


def test_fresh_weights_and_the_validation_loss_do_not_depend_on_ep(steered, tmp_path):
    def start(layout):
        fresh = "model.weights=null optimizer.lr=0 train.steps=1 eval.fraction=0.4 eval.every=1"
        run_program(out := steered().compile(tmp_path / layout[:4], layout, fresh).out)
        *_, last = map(json.loads, (out / "run/metrics.jsonl").read_text().splitlines())
        return read_outcome(out).weights, last["eval_loss"]

    (weights, loss), (expected, plain_loss) = start("dp=2 ep=2 zero=3"), start("dp=1")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert loss == pytest.approx(plain_loss, rel=2e-5)
