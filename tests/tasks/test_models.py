"""How a model gets its task's inputs, and the refusal of one that does not suit the task."""

import functools

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from shardwright.compiler import compile_program
from shardwright.compiler.models.auto import choose_class
from shardwright.compiler.models.inputs import calling
from shardwright.compiler.summary import print_summary
from shardwright.ir.diagnostics import UserError


def _with_scale(forward):
    return functools.wraps(forward)(lambda self, ids: forward(self, ids, 2.0))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 256)

    def forward(self, ids, scale):
        return self.table(ids) * scale


class Decorated(Scaled):
    forward = _with_scale(Scaled.forward)


class Called(Scaled):
    def __call__(self, ids):
        return super().__call__(ids, 2.0)


class Hooked(Scaled):
    def __init__(self):
        super().__init__()
        self.register_forward_pre_hook(lambda module, args: (*args, 2.0))


class Variadic(Scaled):
    def forward(self, *inputs, **options):
        return self.table(*inputs)


def compile_model(out, *settings, **model):
    return compile_program({"model": model, "train": {"seq_len": 8}, "out": str(out)}, settings)


@pytest.mark.parametrize("name", ["Decorated", "Called", "Hooked", "Variadic"])
def test_a_causal_model_need_only_be_callable_on_ids(out, name):
    compiled = compile_model(out, module={"_target_": f"{__name__}.{name}"})
    assert compiled.manifest["parameters"] == 256 * 256


@pytest.mark.parametrize(
    "forward",
    [
        lambda decoder_input_ids, attention_mask, input_ids: (
            input_ids,
            attention_mask,
            decoder_input_ids,
        ),
        lambda source, padding_mask, target: (source, padding_mask, target),
    ],
)
def test_inputs_go_by_name_or_else_in_order(forward):
    module = nn.Module()
    module.forward = forward
    inputs = tuple(torch.arange(3))
    assert calling(module, module, "seq2seq")(*inputs) == inputs


TINY = {"layers": 1, "hidden": 8, "heads": 2}


@pytest.mark.parametrize(
    ("model", "help"),
    [
        ({"spec": "bert", "args": TINY}, "masked_lm"),
        ({"spec": "t5", "args": TINY, "task": "masked_lm"}, "seq2seq"),
        ({"spec": "gpt", "args": TINY, "task": "seq2seq"}, "causal_lm"),
        ({"module": {"_target_": f"{__name__}.Scaled"}, "task": "masked_lm"}, "custom"),
        ({"module": {"_target_": f"{__name__}.Scaled"}}, "custom"),
    ],
)
def test_a_forward_with_other_inputs_is_told_its_task(out, model, help):
    with pytest.raises(UserError, match=f"(?s)does not take the inputs.*model.task={help}"):
        compile_model(out, **model)


@pytest.mark.parametrize(
    ("family", "changes", "task", "cause"),
    [
        ("bert", {"is_decoder": True}, "masked_lm", "only backwards.*model.task=causal_lm"),
        ("t5", {}, "causal_lm", "not a causal language model.*model.task=seq2seq"),
        ("llama", {}, "seq2seq", "not an encoder-decoder model.*model.task=causal_lm"),
        ("vit", {}, "masked_lm", "model.task=custom"),
        ("vit", {}, "custom", "the config names no class"),
    ],
)
def test_a_family_of_another_task_is_told_its_own(family, changes, task, cause):
    with pytest.raises(UserError, match=f"(?s){cause}"):
        choose_class(AutoConfig.for_model(family, **changes), task)


def test_an_encoder_as_a_causal_model_is_warned_of(case, out, capsys):
    print_summary(compile_model(out, hf=case("bert").model["hf"]))
    assert "each position sees its target; set model.task=masked_lm" in capsys.readouterr().out


@pytest.mark.parametrize("has_encoder", [True, False])
def test_barts_decoder_is_a_causal_model(has_encoder):
    config = AutoConfig.for_model("bart", is_encoder_decoder=has_encoder)
    assert choose_class(config, "causal_lm")[0].__name__ == "BartForCausalLM"


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ("causal_lm", "data.mask_rate=0.2"),
        ("masked_lm", "train.decoder_seq_len=4"),
        ("seq2seq", "data.mask_documents=true"),
        ("custom", "model.spec=gpt"),
    ],
)
def test_a_setting_of_another_task_is_refused(out, task, setting):
    with pytest.raises(UserError, match=f"`{setting.partition('=')[0]}` does not apply"):
        compile_model(out, setting, spec="gpt", task=task)
