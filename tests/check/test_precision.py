"""`check` on 16-bit and offloaded programs."""

from pathlib import Path

import pytest
import torch

from shardwright.compiler import compile_program
from shardwright.compiler.check.rounding import RunnersUp
from shardwright.ir.diagnostics import UserError
from tests.check.test_agreement import ADAMW, agreeing, subjects
from tests.check.test_faults import assert_blames
from tests.support.compiling import without_inductor


@pytest.fixture(scope="module")
def bf16(net, tmp_path_factory):
    out = tmp_path_factory.mktemp("bf16") / "out"
    return net("Stack", depth=2).compile(out, "tp=2 train.precision=bf16 micro_batch=8").out


def test_an_offloaded_bf16_program_agrees(family, out, checked, tmp_path):
    case = family("llama")
    offload = (
        f"memory.offload.optimizer=nvme memory.offload.params=cpu memory.offload.path={tmp_path}"
    )
    case.compile(out, "dp=2 zero=3 train.precision=bf16", ADAMW, offload)
    report = agreeing(checked, out)
    assert subjects(report, "gradient") == {name for name, _ in case.module.named_parameters()}
    assert subjects(report, "output") == set(range(5))


def test_a_compiled_program_agrees(net, out, checked):
    case = net("Stack", depth=2)
    case.compile(out, "train.precision=bf16 backend.compile=true")
    with without_inductor():
        report = agreeing(checked, out)
    assert subjects(report, "gradient") == {name for name, _ in case.module.named_parameters()}


def compile_mixture(out, seed, top_k):
    args = {"layers": 4, "hidden": 64, "heads": 4, "experts": 8, "top_k": top_k}
    train = {"precision": "bf16", "seq_len": 32, "global_batch": 4, "seed": seed}
    compile_program({"model": {"spec": "mixtral", "args": args}, "train": train}, [f"out={out}"])
    return out


@pytest.mark.thorough
@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_choice_of_experts_that_rounding_turns_is_no_fault(out, checked, seed, top_k):
    agreeing(checked, compile_mixture(out, seed, top_k), steps=3)


@pytest.mark.thorough
def test_a_fault_in_the_experts_shows_above_such_choices(out, edited, checked):
    wrong = edited(compile_mixture(out, 3, 2), "blocks.py", "places, div).", "places, 1.2 * div).")
    assert_blames(checked(wrong), "the output of `model.layers.")


@pytest.mark.thorough
def test_a_loss_that_rounds_alike_in_every_draw_is_no_fault(out, checked):
    example = Path(__file__).parents[2] / "examples/vit/vit.yaml"
    compile_program(example, ["train.precision=bf16", "model.lora.rank=2", f"out={out}"])
    agreeing(checked, out, steps=3)


def test_only_a_near_tie_goes_to_the_runner_up():
    scores = torch.tensor([[0.1, 1.0, 0.5, 0.499], [0.1, 1.0, 0.5, 0.4]])
    with RunnersUp(torch.bfloat16):
        values, places = scores.topk(2)
    assert places.tolist() == [[1, 3], [1, 2]]
    assert torch.equal(values, scores.gather(1, places))


def test_fp16_is_compared_once_its_scale_has_fallen(net, out, checked):
    case = net("Stack", depth=2)
    settings = "pp=2 train.precision=fp16 train.loss_scale.initial=16777216"
    case.compile(out, settings, "train.steps=1")
    with pytest.raises(UserError, match="overflow in every step"):
        checked(out)

    held = "optimizer.warmup_steps=8 optimizer.count_skipped=false"
    case.compile(out, settings, "train.steps=9", held)
    lines = []
    report = agreeing(checked, out, steps=1, say=lines.append)
    assert "skipped" in lines[1]
    assert {m.step for m in report.measurements if m.key.kind == "gradient"} == {len(lines) - 1}


@pytest.mark.parametrize(
    ("file", "old", "new", "title"),
    [
        (
            "blocks.py",
            'dw["up.bias"] +=',
            'dw["up.bias"] += 1.05 *',
            "the gradient of `layers.1.up.",
        ),
        ("blocks.py", '_(w["down.bias"]', '_(1.2 * w["down.bias"]', "the output of `layers.0`"),
        (
            "runtime/optimizer.py",
            '"w").copy_(masters)',
            '"w")',
            "after step 1, `embedding` computes",
        ),
    ],
)
def test_a_fault_shows_above_the_rounding(bf16, edited, checked, file, old, new, title):
    assert_blames(checked(edited(bf16, file, old, new)), title)
