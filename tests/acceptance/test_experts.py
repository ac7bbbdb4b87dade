"""Mixtures of experts compose with every other feature."""

import pytest

from shardwright.compiler.dsl import build_model
from tests.check.conftest import checked  # noqa: F401
from tests.experts.support import mixture_case
from tests.memory import test_plan
from tests.support.oracle import assert_same, module_case, read_outcome
from tests.support.ranks import run_program

BALANCED = "balance_loss=0.5"
SIZES = {"layers": 4, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn": 96, "experts": 4}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen2_moe", "tp=2 sequence=true recompute=selective activations=cpu"),
        ("qwen3_moe", "pp=2 dp=2 zero=2 optimizer=cpu loss_chunk=5 z_loss=0.1"),
        ("gpt_oss", "tp=5 sequence=true micro_batch=1"),
        ("glm4_moe", "tp=2 sequence=true debug.detect_nan=true debug.watch=[**.experts]"),
        ("mixtral", "tp=2 backend.compile=true"),
    ],
)
def test_a_layout_matches(tmp_path, out, name, layout):
    mixture_case(tmp_path, name).check(out, layout, BALANCED)


def test_experts_that_stay_whole_take_a_slice_of_the_sequence(tmp_path, out):
    whole = "replicate model.layers.*.mlp"
    mixture_case(tmp_path, "mixtral").check(out, "tp=5 sequence=true", BALANCED, strategy=whole)


def test_the_shipped_model_resumes_in_another_layout(tmp_path, out):
    args = {**SIZES, "vocab": 101}
    case = module_case(tmp_path, build_model("mixtral", args), {"spec": "mixtral", "args": args})
    first = tmp_path / "first"
    case.compile(first, "tp=2 dp=2 zero=3")
    run_program(first, "--stop-after", "1", "--run-dir", str(tmp_path / "run"))
    compiled = case.compile(out, "pp=2 schedule=zbv")
    run_program(out, "--run-dir", str(tmp_path / "run"))
    assert_same(read_outcome(tmp_path), case.reference(compiled.config), case.module)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_check_agrees(tmp_path, out, checked, precision):  # noqa: F811
    layout = f"tp=2 pp=2 precision={precision} eval.fraction=0.2 train.global_batch=4"
    mixture_case(tmp_path, "mixtral").compile(out, layout, BALANCED)
    report = checked(out, steps=1)
    assert report.fault is None, f"{report}\n{report.fault}"


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 zero=3",
        f"tp=2 sequence=true precision=bf16 {BALANCED}",
        "pp=2 schedule=zero_bubble recompute=selective",
        "recompute=full precision=bf16",
    ],
)
def test_the_planned_peak_holds(layout, out):
    model = {"spec": "mixtral", "args": SIZES}
    test_plan.test_the_planned_peak_is_within_5_percent(model, layout, out)
