"""Which of transformers' classes serves each task."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import transformers

from shardwright.ir.diagnostics import UserError


class Auto(NamedTuple):
    noun: str
    builder: Any
    classes: Any
    """By the class of their config."""


AUTO = {
    "seq2seq": Auto(
        "an encoder-decoder model",
        transformers.AutoModelForSeq2SeqLM,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ),
    "masked_lm": Auto(
        "a masked language model",
        transformers.AutoModelForMaskedLM,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
    ),
    "causal_lm": Auto(
        "a causal language model",
        transformers.AutoModelForCausalLM,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ),
}


def choose_class(config: Any, task: str) -> tuple[type, Callable[..., Any]]:
    """The class for a task, and the function that builds it from its config.

    This imports the class, before recording starts, so that tensors at its file's top are real.
    """
    if task not in AUTO:
        model_class = _saved_class(config)
        return model_class, model_class._from_config
    if not (_suits(config, task) or _sees_targets(config, task)):
        raise _unsuited(config, task)
    _, builder, classes = AUTO[task]
    return classes[type(config)], partial(builder.from_config, trust_remote_code=False)


def task_warnings(config: Any, task: str) -> tuple[str, ...]:
    warning = (
        f"`{config.model_type}` attends both ways, so each position sees its target; "
        "set model.task=masked_lm, or model.config.is_decoder=true"
    )
    return (warning,) if _sees_targets(config, task) else ()


def _sees_targets(config: Any, task: str) -> bool:
    return task == "causal_lm" and type(config) in AUTO[task].classes and not _suits(config, task)


def _saved_class(config: Any) -> Any:
    name = next(iter(config.architectures or ()), "")
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UserError(
            f"transformers has no model class `{name}`" if name else "the config names no class",
            key="model.hf",
            note="`model.task=custom` builds the first of the config's `architectures`",
            help="name one, as in model.config.architectures=[ViTForImageClassification]",
        )
    return found


def _unsuited(config: Any, task: str) -> UserError:
    suited = [name for name in AUTO if _suits(config, name)]
    note = None
    if task == "masked_lm" and type(config) in AUTO[task].classes and not _has_two_stacks(config):
        note = "it attends only backwards, unless model.config.is_decoder=false"
    return UserError(
        f"`{config.model_type}` is not {AUTO[task].noun}",
        key="model.task",
        note=note,
        help=f"set model.task={next(iter(suited), 'custom')}",
    )


def _suits(config: Any, task: str) -> bool:
    """BERT and its kin are listed for two tasks, and `is_decoder` says which attention they run."""
    if type(config) not in AUTO[task].classes:
        return False
    is_decoder = getattr(config, "is_decoder", None)
    if task == "masked_lm":
        return not (is_decoder or _has_two_stacks(config))
    is_encoder = is_decoder is False and _suits(config, "masked_lm")
    return not is_encoder


def _has_two_stacks(config: Any) -> bool:
    """BART's causal class takes its decoder alone, whatever the config says."""
    return config.is_encoder_decoder or type(config) in AUTO["seq2seq"].classes
