"""`debug.detect_nan` names the first fault, and nothing that is none."""

import pytest
from safetensors.torch import load_file, save_file

from tests.probes.support import assert_trained_alike, metrics
from tests.support.ranks import RankFailure, run_program

DETECT = "debug.detect_nan=true"


def complaint(out):
    with pytest.raises(RankFailure) as failure:
        run_program(out)
    assert failure.value.status == 1
    assert not metrics(out)
    return failure.value.output


@pytest.mark.parametrize(
    "phase, line, layout",
    [
        ("forward", "hidden = (hidden.square() * -1.0 - 1).log()", "pp=2 precision=fp16"),
        ("backward", "hidden = hidden + (hidden * 0).sqrt()", "pp=2 schedule=zero_bubble"),
    ],
)
def test_the_first_fault_is_named_and_not_those_that_follow(faulty, out, phase, line, layout):
    faulty(phase).compile(out, DETECT, layout, strategy="cut before layers.2")
    said = complaint(out)
    assert "nets.py:" in said
    assert line in said
    assert "rank 1, block `layer_2`, layer `layers.2`" in said
    assert f"phase {phase}, micro-batch 0" in said


def test_the_rank_that_holds_a_bad_weight_is_named(faulty, out):
    case = faulty()
    weights = load_file(case.model["weights"])
    weights["layers.1.up.weight"][14, 0] = float("nan")
    save_file(weights, case.model["weights"])
    case.compile(out, DETECT, "tp=2")
    said = complaint(out)
    assert "the result of `linear` is not finite, in step 1" in said
    assert "rank 1, block `layer`, layer `layers.1`, module `up`, phase forward" in said


def test_masks_and_the_search_for_a_loss_scale_are_no_fault(faulty, out, tmp_path):
    case, fp16 = faulty(), "precision=fp16 train.loss_scale.initial=1e9"
    for folder, setting in ((out, DETECT), (tmp_path / "plain", "")):
        case.compile(folder, fp16, setting)
        run_program(folder)
    assert metrics(out)[0]["skipped"]
    assert_trained_alike(out, tmp_path / "plain")

    case.compile(tmp_path / "fixed", fp16, DETECT, "train.loss_scale.dynamic=false")
    assert "layer `head`" in complaint(tmp_path / "fixed")
