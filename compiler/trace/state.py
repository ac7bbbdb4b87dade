"""Lends the module traced tensors, and refuses what would differ from one step to the next."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from shardwright.compiler.trace import memory, private
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.source import is_user_file, location
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.aten import type_of
from shardwright.ir.diagnostics import UserError


def declare_weights(
    recorder: Recorder, root: nn.Module, buffer_values: Mapping[str, torch.Tensor]
) -> None:
    """Give each parameter and buffer a `get_attr` node and a stand-in."""

    def declare(name: str, tensor: torch.Tensor, owner: str, **facts: Any) -> Traced:
        node = recorder.builder.source("get_attr", name, type_of(tensor), **facts)
        stand_in = recorder.stand_ins[id(tensor)] = Traced.of(recorder.builder, node)
        stand_in.slot.owner = owner
        vars(stand_in).update(vars(tensor) | vars(stand_in))
        return stand_in

    for name, parameter in root.named_parameters():
        owner = f"the parameter `{name}`"
        trainable = parameter.requires_grad
        declare(name, parameter, owner, varies=owner, gradient=trainable).pass_for_parameter()
    for name, buffer in root.named_buffers():
        owner = f"the buffer `{name}`"
        value = buffer_values.get(name, buffer)
        if value.is_meta:
            declare(name, buffer, owner, varies=owner)
        else:
            declare(name, buffer, owner, varies=None, value=value.to("cpu", buffer.dtype))


@contextmanager
def lend_weights(recorder: Recorder, root: nn.Module) -> Iterator[None]:
    """Put the stand-ins in the module. Afterwards its attributes are as they were."""
    members = set(root.modules())

    def check_assignment(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
        old = getattr(module, name, None)
        if new is not old and not _is_harmless(recorder, old, new):
            owner = old.slot.owner if isinstance(old, Traced) and module in members else ""
            memory.refuse_state(recorder.builder, owner or f"the module's `{name}`")

    with ExitStack() as undo:
        for module in members:
            undo.callback(_restore, vars(module), dict(vars(module)))
            for table in private.tensor_tables(module):
                undo.callback(_restore, table, dict(table))
                table.update({k: recorder.stand_ins.get(id(x), x) for k, x in table.items()})
        undo.enter_context(register_module_buffer_registration_hook(check_assignment))
        undo.enter_context(register_module_parameter_registration_hook(check_assignment))
        yield


def _is_harmless(recorder: Recorder, old: Any, new: torch.Tensor | None) -> bool:
    """Whether a buffer is only being set to a constant before its first use, as in every step."""
    if isinstance(new, nn.Parameter) or isinstance(old, nn.Parameter):
        return False
    if isinstance(new, Traced) and new.node.meta["varies"]:
        return False
    return not (isinstance(old, Traced) and (old.node.users or old.node.meta.get("read")))


def _restore(table: dict[str, Any], contents: dict[str, Any]) -> None:
    table.clear()
    table.update(contents)


def refuse_backward_hooks(root: nn.Module) -> None:
    for path, module in root.named_modules():
        for hook in private.backward_hooks(module):
            code = getattr(inspect.unwrap(hook), "__code__", None)
            raise UserError(
                f"a backward hook on {f'`{path}`' if path else 'the model'} would never run",
                at=code and location(code.co_filename, code.co_firstlineno),
                note="the program computes gradients without autograd",
                help="remove it, or change the gradient in a `torch.autograd.Function`",
            )


@contextmanager
def refuse_host_randomness(run_again: Callable[[], Any]) -> Iterator[None]:
    """A number drawn in Python while tracing would be the same in every step.

    If a generator moves, a second, slower run finds the line that moved it.
    """
    before = _generator_states()
    yield
    if _generator_states() != before:
        _watch_generators(run_again)


def _generator_states() -> tuple[Any, ...]:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _watch_generators(run: Callable[[], Any]) -> None:
    before = _generator_states()
    lines: dict[FrameType, int] = {}
    places = []

    def watch(frame: FrameType, event: str, arg: Any) -> Any:
        if places or not is_user_file(frame.f_code.co_filename):
            return None
        if frame in lines and _generator_states() != before:
            places.append(location(frame.f_code.co_filename, lines[frame]))
        lines[frame] = frame.f_lineno
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        run()
    finally:
        sys.settrace(previous)
    if places:
        raise UserError(
            "the model draws a random number in Python",
            at=places[0],
            note="the draw would be made once, when compiling, and hold for every step",
            help="draw with `torch.rand` and choose with `torch.where`, or remove the draw",
        )
