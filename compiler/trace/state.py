"""Lends the module traced tensors, and refuses what would differ from one step to the next."""

import inspect
import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any

import numpy
import torch
from torch import fx, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from shardwright.compiler.trace import memory, private
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.source import is_user_file, location
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.aten import type_of
from shardwright.ir.diagnostics import Location, UserError

_PADDING_ADVICE = "warn_if_padding_and_no_attention_mask"
"""A method of transformers' models that reads the token ids, only to log a warning."""


def declare_weights(
    recorder: Recorder, root: nn.Module, buffer_values: Mapping[str, torch.Tensor]
) -> None:
    """Give each parameter and buffer a `get_attr` node and a stand-in."""

    def declare(name: str, tensor: torch.Tensor, owner: str, **facts: Any) -> Traced:
        type = type_of(tensor)
        if isinstance(tensor, nn.Parameter) and type.dtype == torch.float32:
            type = replace(type, dtype=recorder.dtype)
        node = recorder.builder.source("get_attr", name, type, **facts)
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
        facts = {"varies": owner} if value.is_meta else {"varies": None, "value": value}
        recorder.buffers.add(declare(name, buffer, owner, **facts).slot)


@contextmanager
def lend_weights(recorder: Recorder, root: nn.Module) -> Iterator[None]:
    """Put the stand-ins in the module. Afterwards its attributes are as they were."""

    def check_assignment(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
        old = getattr(module, name, None)
        if new is old:
            return
        nodes = [x.node if isinstance(x, Traced) else None for x in (old, new)]
        if any(isinstance(x, nn.Parameter) for x in (old, new)) or not memory.may_reset(*nodes):
            owner = old.slot.owner if isinstance(old, Traced) else ""
            memory.refuse_state(recorder.builder, owner or f"a module's `{name}`")

    with ExitStack() as undo:
        for module in root.modules():
            undo.callback(_restore, vars(module), dict(vars(module)))
            for table in private.tensor_tables(module):
                undo.callback(_restore, table, dict(table))
                table.update({k: recorder.stand_ins.get(id(x), x) for k, x in table.items()})
            if hasattr(type(module), _PADDING_ADVICE):
                vars(module)[_PADDING_ADVICE] = lambda *args, **kwargs: None
        undo.enter_context(register_module_buffer_registration_hook(check_assignment))
        undo.enter_context(register_module_parameter_registration_hook(check_assignment))
        yield


def _restore(table: dict[str, Any], contents: dict[str, Any]) -> None:
    table.clear()
    table.update(contents)


def attributes(root: nn.Module) -> dict[str, Any]:
    """The numbers and tensors that the modules hold, by path, however deep in their containers."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(path: str, held: Any) -> None:
        if isinstance(held, int | float | torch.Tensor):
            found[path] = held
        elif id(held) not in seen and (contents := _contents(held)):
            seen.add(id(held))
            for name, item in contents:
                visit(f"{path}.{name}".lstrip("."), item)

    for path, module in root.named_modules():
        for table in (vars(module), *private.tensor_tables(module)):
            visit(path, table)
    return found


def _contents(held: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(held, dict):
        return held.items()
    if isinstance(held, list | tuple | deque):
        return list(enumerate(held))
    is_code = callable(held) or isinstance(held, ModuleType | logging.Logger)
    return () if is_code else getattr(held, "__dict__", {}).items()


def refuse_carried_state(
    root: nn.Module, before: Mapping[str, Any], first: fx.Node, run: Callable[[], fx.Node]
) -> None:
    """Refuse a model whose later steps would differ from its first. `before` is its `attributes`.

    Most attributes that a forward sets are harmless: cached masks, values kept for inspection.
    A second call tells those from counters and from memories of the previous batch.
    """
    after = attributes(root)
    changed = [name for name in after if after[name] is not before.get(name)]
    if not changed:
        return
    graph = first.graph
    length = len(graph.nodes)
    second = run()
    numbers: dict[fx.Node, int] = {}  # Equal for nodes that compute the same thing.
    computations: dict[tuple[Any, str], int] = {}
    for node in graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), lambda x: f"%{numbers[x]}")
        numbers[node] = computations.setdefault((node.target, repr(arguments)), len(computations))
    again = attributes(root)
    # A counter may switch the model to other code at any later step.
    counters = [
        n for n in changed if isinstance(after[n], int | float) and again.get(n) != after[n]
    ]
    differs = numbers[first] != numbers[second]
    if differs or counters:
        names = changed if differs else counters
        raise UserError(
            "the model computes something else when it is called a second time"
            if differs
            else "the model counts its calls, so later steps may differ from the first",
            key="model",
            note=f"its forward changes {', '.join(f'`{name}`' for name in names[:3])}",
            help="keep nothing between calls; the program runs the same operators in every step",
        )
    for node in reversed(list(graph.nodes)[length:]):
        graph.erase_node(node)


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
    places: list[Location] = []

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
