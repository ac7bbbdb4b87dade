"""A model's own loss gives the plain model's answer, however unequal the micro-batches' weights."""

import json

import pytest
import torch

from tests.custom import nets
from tests.custom.support import WORTH, custom_case
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import run_program


def metrics(out):
    return [json.loads(line) for line in (out / "run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 tp=2 pp=2 zero=3 sequence=true recompute=full",
        "pp=2 schedule=zbv micro_batch=1 activations=cpu",
    ],
)
def test_unequal_weights_give_the_plain_answer(layout, tmp_path, out):
    compiled = custom_case(tmp_path).check(out, layout)
    worths = torch.tensor(
        [item["worth"] for item in map(nets.Pictures(keys=WORTH).__getitem__, range(24))]
    )
    assert [line["tokens"] for line in metrics(out)] == pytest.approx(worths.view(3, 8).sum(1))
    if compiled.lowered.strategy.sequence:
        graph = compiled.lowered.history["tensor"]
        assert graph.blocks["layer"].forward.inputs[0].shape == (2, 3, 16)  # 3 of 5 positions
        assert compiled.lowered.strategy.splits["layers.0.linear1"] == "column"


@pytest.mark.parametrize(
    ("returns", "first_weight"),
    [
        ("by_rarity", 1.75 + 3 + 0.5 + 1.125 + 1.75),
        ("clamped", 5),
        ("over_samples", 8),
        ("by_shape", 40),
    ],
)
def test_each_kind_of_result_has_its_weight(returns, first_weight, tmp_path, out):
    custom_case(tmp_path, returns=returns, layers=1).check(out)
    assert metrics(out)[0]["tokens"] == first_weight


@pytest.mark.parametrize("as_tuple", [False, True])
def test_fields_may_be_arguments(as_tuple, tmp_path, out):
    custom_case(tmp_path, "ByName", {"as_tuple": as_tuple}, layers=1).check(out)


def test_evaluation_counts_each_held_out_sample_once(tmp_path, out):
    case = custom_case(tmp_path, layers=2)
    held_out = f"eval.dataset={{_target_:{nets.__name__}.Pictures,keys:[{','.join(WORTH)}]}}"
    compiled = case.compile(out, "dp=2 pp=2 micro_batch=4", held_out)
    run_program(out, "eval.dataset={count:11}")  # 4 + 4 + 2 + 1
    case.module.load_state_dict(case.reference(compiled.config).weights, strict=False)
    expected = case.loss(case.module, range(11)).item()
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(expected, rel=2e-5)


def test_a_run_resumes_in_another_layout(tmp_path, out):
    case, other = custom_case(tmp_path, layers=2), tmp_path / "other"
    case.compile(other, "tp=2 micro_batch=4")
    run_program(other, "--stop-after", 1, "--run-dir", out / "run")
    compiled = case.compile(tmp_path / "second", "dp=2 zero=2")
    run_program(compiled.out, "--run-dir", out / "run")
    assert_same(read_outcome(out), case.reference(compiled.config), case.module)
