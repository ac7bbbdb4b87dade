"""How a model is given the inputs of a task on tokens."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwright.compiler.dsl.layers import DefinedModule
from shardwright.ir.diagnostics import UserError

INPUTS = {
    "causal_lm": ("input_ids",),
    "masked_lm": ("input_ids", "attention_mask"),
    "seq2seq": ("input_ids", "attention_mask", "decoder_input_ids"),
}
"""What each task on tokens passes, in order, under transformers' names."""


def calling(forward: Callable[..., object], module: nn.Module, task: str) -> Callable[..., object]:
    """`forward`, which runs `module`, as a function of the task's inputs."""
    if task not in INPUTS:
        return forward
    names = INPUTS[task]
    if len(names) == 1:
        return partial(_tried, forward, module, task)
    signature = _signature(module)
    named = {n for n, p in signature.parameters.items() if p.kind is not p.POSITIONAL_ONLY}
    if named.issuperset(names):
        return lambda *inputs: forward(**dict(zip(names, inputs, strict=True)))
    _check_takes(signature, task)
    return forward


def _tried(forward: Callable[..., object], module: nn.Module, task: str, ids: Tensor) -> object:
    """A hook, a decorator or `__call__` may supply the rest, so only a failure is explained."""
    try:
        return forward(ids)
    except TypeError:
        _check_takes(_signature(module), task)
        raise


def _check_takes(signature: inspect.Signature, task: str) -> None:
    if _takes(signature, names := INPUTS[task]):
        return
    suited = next((other for other, given in INPUTS.items() if _takes(signature, given)), "custom")
    raise UserError(
        f"the model's forward does not take the inputs of `model.task={task}`",
        key="model.task",
        note=f"it takes ({', '.join(signature.parameters)}), and is given ({', '.join(names)})",
        help=f"set model.task={suited}, or give it those arguments",
    )


def _signature(module: nn.Module) -> inspect.Signature:
    """A model of the DSL lists its inputs, since all share one `forward`."""
    if isinstance(module, DefinedModule):
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in module._inputs])
    return inspect.signature(module.forward)


def _takes(signature: inspect.Signature, names: Sequence[str]) -> bool:
    """By position. Only an argument that is called a mask gets the mask, lest two be swapped."""
    try:
        bound: dict[str, Any] = signature.bind(*names).arguments
    except TypeError:
        return False
    return all("mask" in name for name, given in bound.items() if given == "attention_mask")
