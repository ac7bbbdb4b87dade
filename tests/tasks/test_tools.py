"""Evaluation, 16 bits, `check`, the planner, `inspect` and the report, for BERT and T5."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardwright.compiler import cli
from shardwright.compiler.check.dry import dry_run
from shardwright.compiler.check.steps import check
from tests.check.conftest import Forked
from tests.memory.test_plan import peak_in_a_step
from tests.support.oracle import read_outcome
from tests.support.ranks import run_program
from tests.support.thorough import thorough
from tests.tasks.support import corpus_of, predict_apart, unpadded_targets

BERT_FIRST = pytest.mark.parametrize("name", ["bert", thorough("t5")])
BOTH_THOROUGH = pytest.mark.parametrize("name", [thorough("t5"), thorough("bert")])


@BERT_FIRST
def test_evaluation_counts_each_held_out_target_once(case, out, name):
    compiled = case(name).compile(out, "dp=2 eval.fraction=0.4 optimizer.lr=0 train.steps=1")
    run_program(out)
    held_out = corpus_of(out).held_out
    assert held_out.samples % compiled.config.train.global_batch
    samples = list(map(held_out.example, range(held_out.samples)))
    targets = torch.cat(list(map(unpadded_targets, samples)), 1)[0]
    expected = F.cross_entropy(predict_apart(case(name).module, samples), targets).item()
    line = json.loads((out / "run/metrics.jsonl").read_text())
    assert line["eval_loss"] == pytest.approx(expected, rel=2e-5)


@BOTH_THOROUGH
@pytest.mark.parametrize("precision", ["bf16", "fp16 train.loss_scale.initial=64"])
def test_16_bits_stay_near_the_plain_model(case, out, name, precision):
    compiled = case(name).compile(out, f"tp=2 pp=2 precision={precision}")
    run_program(out)
    ours, plain = read_outcome(out), case(name).reference(compiled.config)
    np.testing.assert_allclose(ours.losses, plain.losses, rtol=2**-8)
    np.testing.assert_allclose(ours.grad_norms, plain.grad_norms, rtol=2**-5)


@BERT_FIRST
def test_check_agrees_and_finds_a_lost_mask(case, out, name):
    case(name).compile(out, "pp=2")
    assert (fault := dry_run(out)) is None, str(fault)
    assert check(out, steps=1, device="cpu", launcher=Forked).fault is None
    blocks, mask = out / "blocks.py", 'batch["attention_mask"]'
    blocks.write_text(blocks.read_text().replace(mask, f"torch.ones_like({mask})"))
    assert check(out, steps=1, device="cpu", launcher=Forked).fault is not None


@BOTH_THOROUGH
@pytest.mark.parametrize(
    "layout", ["dp=2 tp=2 pp=2 zero=3 sequence=true eval.fraction=0.2", "tp=2 precision=bf16"]
)
def test_check_agrees_in_other_layouts(case, out, name, layout):
    case(name).compile(out, layout)
    assert (fault := dry_run(out)) is None, str(fault)
    assert check(out, steps=1, device="cpu", launcher=Forked).fault is None


@BOTH_THOROUGH
def test_the_planner_lays_it_out_and_its_memory_is_as_planned(case, out, name):
    manifest = case(name).compile(out, "auto=true cluster.devices=2").manifest
    ranks_in_a_stage = 2 // len(manifest["stages"])
    for rank, measured in run_program(out, around=peak_in_a_step, strict=False):
        planned = manifest["stages"][rank // ranks_in_a_stage]["resident_bytes"]
        assert planned == pytest.approx(measured, rel=0.05)


@BOTH_THOROUGH
def test_inspect_and_the_report_show_each_stack(case, out, name, capsys):
    case(name).compile(out, "tp=2 pp=2")
    for flags in ([], ["--parameters"], ["--collectives"]):
        assert cli.main(["inspect", str(out), *flags]) == 0
    stacks = ["encoder.block", "decoder.block"] if name == "t5" else ["encoder.layer"]
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert all(stack in text for stack in stacks)


@pytest.mark.thorough
def test_check_sees_both_stacks_under_cp(case, out):
    case("t5").compile(out, "cp=2")
    report = check(out, steps=1, device="cpu", launcher=Forked)
    assert report.fault is None
    outputs = {each.key.subject for each in report.measurements if each.key.kind == "output"}
    assert len(outputs) >= 6  # three layers in each stack
