"""In-place and `out=` operators, recorded as their functional twins and a write."""

from functools import cache
from typing import Any

import torch

from shardwright.compiler.trace import memory
from shardwright.compiler.trace.builder import aten
from shardwright.compiler.trace.private import Overload, schema
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.shapes import named_arguments, tensors_in
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.aten import kind_of, overloads


@cache
def written_arguments(overload: Overload) -> tuple[str, ...]:
    formals = schema(overload).arguments
    return tuple(f.name for f in formals if f.alias_info and f.alias_info.is_write)


def functional_call(
    recorder: Recorder, overload: Overload, args: Any, kwargs: Any
) -> tuple[Overload, tuple[Any, ...], dict[str, Any]]:
    """The call that returns what this one writes."""
    given = named_arguments(overload, args, kwargs)
    for target in tensors_in([given[name] for name in written_arguments(overload)]):
        root = target.slot
        while root.view:
            root = root.view.base
        if root.owner:
            memory.refuse_state(recorder.builder, root.owner)
    twin = _twin(overload)
    if twin is None:
        recorder.builder.refuse(
            f"`{kind_of(overload)}` changes its operands and has no functional form",
            help="use an operator that returns a new tensor",
        )
    positional = [given[f.name] for f in schema(overload).arguments if not f.kwarg_only]
    keywords = {name: arg for name, arg in kwargs.items() if name not in _outs(overload)}
    return twin, tuple(positional), keywords


def store(recorder: Recorder, overload: Overload, args: Any, kwargs: Any, results: Any) -> Any:
    """Write the results of the functional twin, and return what the operator would."""
    given = named_arguments(overload, args, kwargs)
    targets = tensors_in([given[name] for name in written_arguments(overload)])
    for target, result in zip(targets, tensors_in(results), strict=True):
        if result is target:
            continue
        if torch.Tag.inplace_view in overload.tags:
            target.become(result)
        elif _outs(overload) and target.numel() == 0:  # An empty `out` is resized to fit.
            target.become(recorder.call(aten.to.dtype, result, target.dtype))
        elif target.shape == result.shape:
            target.assign(recorder.builder.cast(result.node, target.dtype))
        else:
            raise RuntimeError(
                f"a result of shape {list(result.shape)} does not fit in {list(target.shape)}"
            )
    if not schema(overload).returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def copy(recorder: Recorder, target: Traced, source: Traced, non_blocking: bool = False) -> Traced:
    if memory.same_elements(target.slot, source.slot):
        return target
    source = recorder.call(aten.to.dtype, source, target.dtype)
    if source.shape != target.shape:
        source = recorder.call(aten.expand.default, source, list(target.shape))
    node = source.node if torch.is_grad_enabled() else recorder.builder.detach(source.node)
    is_buffer = target.slot in recorder.buffers and not recorder.builder.in_region
    if is_buffer and memory.may_reset(target.node, node):
        target.slot.node = node
    else:
        target.assign(node)
    return target


def fill(recorder: Recorder, target: Traced, number: float = 0) -> Traced:
    return copy(recorder, target, recorder.call(aten.full_like.default, target, number))


def _outs(overload: Overload) -> list[str]:
    return [formal.name for formal in schema(overload).arguments if formal.is_out]


@cache
def _twin(overload: Overload) -> Overload | None:
    kind = kind_of(overload)
    if _outs(overload):
        names = [kind]
    elif kind.startswith("__i"):
        names = ["__" + kind.removeprefix("__i")]
    elif kind.endswith("_"):
        names = [kind + "functional", kind[:-1]]
    else:
        return None
    positional, keywords = _signature(overload)
    for name in names:
        for candidate in overloads(name) if hasattr(aten, name) else ():
            its_positional, its_keywords = _signature(candidate)
            fits = its_positional == positional and its_keywords >= keywords
            if fits and not written_arguments(candidate):
                return candidate
    return None


def _signature(overload: Overload) -> tuple[list[str], set[str]]:
    formals = [formal for formal in schema(overload).arguments if not formal.is_out]
    positional = [str(formal.type) for formal in formals if not formal.kwarg_only]
    return positional, {formal.name for formal in formals if formal.kwarg_only}
