"""`eval_loss` is the plain model's in eval mode, and measuring it changes nothing."""

import copy
import importlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardwright.ir.diagnostics import UserError, VerificationError
from shardwright.ir.program import BucketOp, ReturnLoss, Run, StartExchange
from shardwright.ir.text import format_ir, parse_ir
from shardwright.ir.verify import verify
from shardwright.passes.memory.evaluation import HeldOut
from tests.emit.test_program import assert_passes_ruff
from tests.probes.support import assert_trained_alike, metrics, plain_loss, samples
from tests.support.live_bytes import LiveBytes
from tests.support.oracle import LOSS, read_outcome
from tests.support.ranks import RankFailure, run_program

DROPOUT = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}


def held_out(case, path, count=19):
    """So many samples leave the last batch part empty."""
    size = count * case.seq_len + 1
    tokens = np.random.default_rng(count).integers(case.vocab, size=size, dtype=np.uint16)
    tokens.tofile(path)
    return samples(tokens, case.seq_len)


def plain_eval_loss(case, out, batch, run="run"):
    module = copy.deepcopy(case.module).eval()
    module.load_state_dict(read_outcome(out, run).weights, strict=False)
    with torch.no_grad():
        return pytest.approx(plain_loss(module, batch).item(), rel=LOSS)


def eval_losses(out, run="run"):
    return {line["step"]: line["eval_loss"] for line in metrics(out, run) if "eval_loss" in line}


@pytest.mark.parametrize(
    "name, changes, layout",
    [
        ("gpt2", DROPOUT, "dp=2 pp=2 zero=3 schedule=zbv params=cpu activations=cpu"),
        ("llama", {"attention_dropout": 0.2}, "tp=2 sequence=true recompute=full loss_chunk=5"),
    ],
)
def test_it_is_the_plain_models_loss(family, out, tmp_path, name, changes, layout):
    case, path = family(name, **changes), tmp_path / "held.bin"
    batch = held_out(case, path)
    case.compile(out, layout, f"eval.path={path} eval.every=2")
    run_program(out)
    assert list(eval_losses(out)) == [2, 3]
    assert eval_losses(out)[3] == plain_eval_loss(case, out, batch)
    assert_passes_ruff(out)


@pytest.mark.parametrize("compiled", ["eval.path=FOLDER/first.bin", "eval.fraction=0.25"])
def test_training_is_bit_identical_and_the_keys_change_at_launch(family, out, tmp_path, compiled):
    case, layout = family("gpt2", **DROPOUT), "dp=2 zero=1"
    held_out(case, tmp_path / "first.bin")
    other = held_out(case, tmp_path / "other.bin", count=30)
    case.compile(out, layout, compiled.replace("FOLDER", str(tmp_path)))
    run_program(out, "eval.every=1", "eval.batches=2", f"eval.path={tmp_path / 'other.bin'}")
    assert list(eval_losses(out)) == [1, 2, 3]
    assert eval_losses(out)[3] == plain_eval_loss(case, out, other[: 2 * case.global_batch])

    plain = case.compile(tmp_path / "plain", layout).out
    run_program(plain)
    assert_trained_alike(out, plain)
    assert not list(plain.rglob("evaluation*"))


def test_the_plan_holds_what_is_alive(family, out):
    def peak_while_evaluating(train):
        evaluation, peaks = importlib.import_module("runtime.evaluation").Evaluation, []
        loss = evaluation.loss

        def measured(self):
            live.reset_peak()
            result = loss(self)
            peaks.append(live.peak)
            return result

        evaluation.loss = measured
        with LiveBytes() as live:
            train()
        return max(peaks)

    layout = "dp=2 zero=3 loss_chunk=5 train.steps=1 eval.fraction=0.5"
    (plan,) = family("llama", attention_dropout=0.2).compile(out, layout).lowered.memory
    planned = max(usage.device for at, usage in plan.timeline if isinstance(at, HeldOut))
    assert max(run_program(out, strict=False, around=peak_while_evaluating)) == pytest.approx(
        planned, rel=0.01
    )


def test_only_the_last_step_is_measured_by_default(faulty, out):
    faulty().compile(out, "eval.fraction=0.25")
    run_program(out)
    assert list(eval_losses(out)) == [3]


@pytest.mark.parametrize(
    "compiled, override",
    [
        ("", "eval.every=2"),
        ("", "eval.path=TOKENS"),
        ("eval.path=TOKENS", "eval.path=null"),
    ],
)
def test_a_launch_cannot_add_or_remove_it(faulty, out, compiled, override):
    case = faulty()
    tokens = str(case.folder / "tokens.bin")
    case.compile(out, compiled.replace("TOKENS", tokens))
    with pytest.raises(RankFailure, match="help: run `") as failure:
        run_program(out, override.replace("TOKENS", tokens))
    assert failure.value.status == 2


@pytest.mark.parametrize(
    "fault, settings, words",
    [
        (None, "eval.every=2", "no effect without held-out data"),
        (None, "eval.fraction=0.1 eval.path=held.bin", "set twice"),
        (None, "eval.fraction=1", "below 1"),
        ("always_drops", "eval.fraction=0.25", r"eval mode(.|\n)*F.dropout\(hidden"),
        ("noisy", "eval.fraction=0.25", r"eval mode(.|\n)*randn_like\(hidden"),
    ],
)
def test_refusals(faulty, out, fault, settings, words):
    with pytest.raises(UserError, match=words):
        faulty(fault).compile(out, settings)


def test_it_is_verified_planned_and_printed_like_any_program(faulty, out):
    layout = "dp=2 pp=2 zero=3 schedule=interleaved eval.fraction=0.25"
    lowered = faulty().compile(out, layout, "debug.watch=[head] debug.detect_nan=true").lowered
    program, evaluation = lowered.program, lowered.program.evaluation
    assert format_ir(parse_ir(format_ir(program))) == format_ir(program)
    assert all(op.results for block in evaluation.graph.blocks.values() for op in block.ops())
    assert "evaluate(head, micro_batch=1)" in (out / "memory" / "stage_1.csv").read_text()

    first, *others = evaluation.stages

    def without(kind):
        place = next(n for n, item in enumerate(first.step) if isinstance(item, kind))
        return replace(first, step=first.step[:place] + first.step[place + 1 :])

    takes_grads = replace(first, step=(BucketOp("take_grads", "embedding"), *first.step))
    for stage in (*map(without, (Run, StartExchange, BucketOp, ReturnLoss)), takes_grads):
        with pytest.raises(VerificationError, match="in the evaluation: stage 0"):
            verify(replace(program, evaluation=replace(evaluation, stages=(stage, *others))))
