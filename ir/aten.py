"""What the IR needs to know of PyTorch's operators: schemas, tags and result types."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from shardwright.ir.graph import DEVICE, Value, map_values
from shardwright.ir.torch_internals import selected_overload
from shardwright.ir.types import TensorType

_DROPPED_OPTIONS = frozenset({"layout", "pin_memory", "memory_format"})


def packet(kind: str) -> Any:
    """The torch operator behind a kind: `mul` is ATen's, `library.name` a user's."""
    namespace, _, name = kind.rpartition(".")
    return getattr(getattr(torch.ops, namespace or "aten"), name)


def kind_of(overload: Any) -> str:
    namespace, name = overload._schema.name.split("::")
    return name if namespace == "aten" else f"{namespace}.{name}"


@cache
def overloads(kind: str) -> tuple[Any, ...]:
    operator = packet(kind)
    return tuple(getattr(operator, name) for name in operator.overloads())


def normalize(
    overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments in the one form that `Op` holds. Tensors and values pass through."""
    positional, keywords = [], {}
    for index, formal in enumerate(overload._schema.arguments):
        default = formal.default_value if formal.has_default_value() else None
        given = args[index] if index < len(args) else kwargs.get(formal.name, default)
        given = None if formal.name in _DROPPED_OPTIONS else _frozen(given)
        if not formal.kwarg_only:
            positional.append(given)
        elif given is not None and (isinstance(given, torch.Tensor) or given != _frozen(default)):
            keywords[formal.name] = given
    return tuple(positional), keywords


def _frozen(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return tuple(_frozen(item) for item in arg)
    return DEVICE if isinstance(arg, torch.device) else arg


def execute(kind: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], device: str) -> Any:
    """Call an operator whose values have been replaced by tensors."""
    return _call(packet(kind), args, kwargs, device)


def _call(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], device: str) -> Any:
    def place(arg: Any) -> Any:
        return torch.device(device) if arg is DEVICE else arg

    return function(*map(place, args), **{name: place(arg) for name, arg in kwargs.items()})


def _call_on_meta(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    tensors = map_values(args, meta_tensor), map_values(dict(kwargs), meta_tensor)
    return _call(function, *tensors, device="meta")


def unambiguous_name(kind: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """The kind, with the overload that these arguments select if there is a choice.

    Left to choose, torch formats an error for each overload that it passes over. That prints the
    tensor which did not fit, and so makes the host wait for a GPU.
    """
    schemas = (overload._schema for overload in overloads(kind))
    if sum(not any(formal.is_out for formal in schema.arguments) for schema in schemas) < 2:
        return kind
    return f"{kind}.{_call_on_meta(partial(selected_overload, packet(kind)), args, kwargs)}"


def meta_tensor(value: Value) -> torch.Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def type_of(tensor: torch.Tensor) -> TensorType:
    return TensorType(tuple(tensor.shape), tensor.dtype)


_inferred: dict[str, tuple[TensorType | None, ...]] = {}


def returns(
    kind: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[TensorType | None, ...]:
    """What a run on meta tensors returns. Cached: meta kernels are slow and layers repeat."""
    call = (kind, args, tuple(kwargs.items()))
    key = repr(map_values(call, lambda value: [value.shape, value.dtype]))
    if key not in _inferred:
        results = _call_on_meta(packet(kind), args, kwargs)
        results = results if isinstance(results, list | tuple) else [results]
        _inferred[key] = tuple(None if result is None else type_of(result) for result in results)
    return _inferred[key]


def infer(kind: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[TensorType, ...]:
    """The types of an operator's results. A returned None is no result."""
    return tuple(result for result in returns(kind, args, kwargs) if result is not None)


@cache
def is_pointwise(kind: str) -> bool:
    return any(torch.Tag.pointwise in overload.tags for overload in overloads(kind))


@cache
def is_random(kind: str) -> bool:
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads(kind))


@cache
def may_alias(kind: str) -> bool:
    """Whether a result may share memory with an operand."""
    return any(
        result.alias_info is not None and not result.alias_info.is_write
        for overload in overloads(kind)
        for result in overload._schema.returns
    )


@cache
def returns_list(kind: str) -> bool:
    returned = (result for overload in overloads(kind) for result in overload._schema.returns)
    return all(isinstance(result.type, torch.ListType) for result in returned)
