"""Document masks, masked targets and the z-loss, together with everything else."""

import copy
import json

import pytest
import torch.nn.functional as F

from shardwright.compiler import compile_program
from tests.check.conftest import checked  # noqa: F401
from tests.loss.conftest import packed  # noqa: F401
from tests.memory.test_plan import GPT, LLAMA, peak_in_a_step
from tests.support.oracle import LOSS, MASKED, overrides, plain_logits, read_outcome, samples_of
from tests.support.ranks import run_program

BOTH = f"{MASKED} z_loss=0.1"


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "dp=2 tp=2 zero=3 sequence=true recompute=full"),
        ("gemma2", "pp=2 schedule=interleaved loss_chunk=5 debug.detect_nan=true"),
        ("opt", "tp=2 pp=2 sequence=true schedule=zero_bubble micro_batch=1"),
        ("HandWritten", "tp=3 sequence=true micro_batch=1 debug.watch=[layers.0]"),
        ("SequenceFirst", "tp=2 sequence=true optimizer=cpu params=cpu"),
    ],
)
def test_layouts_give_the_plain_result(packed, out, name, layout):  # noqa: F811
    packed(name).check(out, BOTH, layout)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("bloom", "tp=2 precision=fp16 train.loss_scale.initial=256 loss_chunk=5"),
        ("llama", "pp=2 precision=bf16 eval.fraction=0.25 debug.detect_nan=true"),
        ("HandWritten", "precision=bf16 debug.watch=[layers.0]"),
    ],
)
def test_16_bit_programs_pass_the_check(packed, out, checked, name, layout):  # noqa: F811
    packed(name).compile(out, BOTH, layout, "train.global_batch=4")
    report = checked(out)
    assert report.fault is None, f"{report}\n{report.fault}"


def test_evaluation_masks_documents_and_leaves_the_penalty_out(packed, out):  # noqa: F811
    case = packed("gpt2")
    config = case.compile(out, BOTH, "pp=2 eval.fraction=0.5 train.steps=1").config
    run_program(out)
    trained = copy.deepcopy(case.module)
    trained.load_state_dict(read_outcome(out).weights, strict=False)
    ids, targets = (part.chunk(2)[1] for part in samples_of(case.tokens, 12, case.counted))
    expected = F.cross_entropy(plain_logits(trained, ids, config.data), targets.flatten())
    metrics = json.loads((out / "run" / "metrics.jsonl").read_text())
    assert metrics["eval_loss"] == pytest.approx(expected.item(), rel=LOSS)


@pytest.mark.parametrize(
    ("model", "layout"),
    [(LLAMA, "precision=bf16 loss_chunk=64"), (GPT, "pp=2 recompute=selective")],
)
def test_the_planned_peak_is_within_5_percent(model, layout, out):
    train = {"steps": 2, "seq_len": 256, "global_batch": 4, "micro_batch": 2}
    context = ["model.args.context=256"] if model is GPT else []
    settings = overrides(
        out, "data.mask_documents=true data.end_of_text=32 z_loss=0.1", layout, *context
    )
    manifest = compile_program({"model": model, "train": train, "out": str(out)}, settings).manifest
    for stage, measured in run_program(out, around=peak_in_a_step, strict=False):
        assert manifest["stages"][stage]["resident_bytes"] == pytest.approx(measured, rel=0.05)
