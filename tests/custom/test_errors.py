"""Bad items, results and settings are refused with their cause."""

import json

import pytest

from shardwright.compiler import compile_program
from shardwright.ir.diagnostics import UserError
from tests.support.ranks import RankFailure, run_program

NETS = "tests.custom.nets"


def compile_custom(out, *overrides, name="Classifier", returns="by_debt", dataset=None):
    module = {"_target_": f"{NETS}.{name}", "returns": returns, "layers": 1}
    conf = {
        "model": {"task": "custom", "module": module},
        "data": {"dataset": {"_target_": f"{NETS}.Pictures", **(dataset or {})}, "shuffle": False},
        "train": {"steps": 3, "micro_batch": 2},
        "out": str(out),
    }
    (path := out.with_suffix(".yaml")).write_text(json.dumps(conf))
    return compile_program(path, list(overrides))


def spoilt(fault, at):
    return {"_target_": f"{NETS}.Spoilt", "fault": fault, "at": at}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "has no `label`"),
        ("extra", "has an extra `mask`"),
        ("shape", "has `image` as float32[3, 7, 8], not float32[3, 8, 8]"),
        ("dtype", "has `image` as float64[3, 8, 8], not float32[3, 8, 8]"),
        ("text", "`label` is of type str, not a tensor"),
        ("none", "it is of type NoneType"),
        ("class", "has 5 in `label`, but the model has 5 classes for it"),
    ],
)
def test_a_bad_item_is_named(fault, cause, out):
    with pytest.raises(UserError) as raised:
        compile_custom(out, name="ByName", dataset=spoilt(fault, 12))
    assert f"item 12 of `{NETS}.Spoilt`" in raised.value.message
    assert cause in raised.value.message


def test_a_bad_item_on_one_rank_stops_all_with_a_checkpoint(out):
    compile_custom(out, "parallel.dp=2", name="ByName", dataset=spoilt("shape", 7))
    with pytest.raises(RankFailure, match=f"error: item 7 of `{NETS}.Spoilt` has `image` as"):
        run_program(out)
    assert (out / "run/checkpoints/step-1").is_dir()


def test_a_held_out_dataset_must_have_the_same_form(out):
    with pytest.raises(UserError, match="has no `label`") as raised:
        compile_custom(out, f"eval.dataset={{_target_:{NETS}.Pictures,keys:[image]}}")
    assert raised.value.key == "eval.dataset"


def test_a_negative_weight_stops_the_run(out):
    compile_custom(out)
    with pytest.raises(RankFailure, match="the loss of a micro-batch the weight -1"):
        run_program(out)


@pytest.mark.parametrize(
    ("returns", "cause"),
    [
        ("only_logits", r"loss is a torch.float32 tensor of shape \[2, 5\]"),
        ("with_logits", r"weight of the model's loss is a torch.float32 tensor of shape \[2, 5\]"),
        ("summed", "the model's loss is a sum"),
        ("in_fp64", "is given both torch.float64 and torch.float32"),
        ("nothing", "there is no loss in the `dict`"),
        ("by_confidence", "depends on the parameter"),
        ("by_chance", "depends on random numbers"),
        ("misnamed", "have no `class`, only `image`, `label`"),
        ("branching", "reads the value of a tensor that depends on the batch"),
    ],
)
def test_a_bad_forward_is_refused(returns, cause, out):
    with pytest.raises(UserError, match=cause):
        compile_custom(out, returns=returns)


@pytest.mark.parametrize(
    ("returns", "doubts"),
    [
        ("by_debt", []),
        ("penalised", ["divides by a count"]),
        ("unlabelled", ["does not depend on the items' `label`"]),
        ("half_summed", ["is a sum", "does not depend on the items' `label`"]),
    ],
)
def test_a_doubtful_loss_is_warned_of(returns, doubts, out):
    warnings = compile_custom(out, returns=returns).model.warnings
    assert all(doubt in warning for doubt, warning in zip(doubts, warnings, strict=True))


def test_items_that_the_forward_cannot_take_are_refused(out):
    with pytest.raises(UserError, match="missing a required argument: 'label'"):
        compile_custom(out, name="ByName", dataset={"keys": ["image", "labels"]})


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.dataset=null", "needs your own Dataset"),
        ("data.mask_documents=true", "does not apply to `model.task=custom`"),
        ("train.z_loss=0.1", "does not apply to `model.task=custom`"),
        ("memory.loss_chunk=2", "cannot run in chunks"),
    ],
)
def test_settings_for_tokens_are_refused(setting, cause, out):
    with pytest.raises(UserError, match=cause):
        compile_custom(out, setting)
