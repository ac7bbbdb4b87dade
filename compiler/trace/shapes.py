"""What an operator returns, learnt from a run on meta tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from shardwright.compiler.trace.private import Overload, schema, shares_memory
from shardwright.ir.aten import type_of
from shardwright.ir.types import TensorType

_META = torch.device("meta")


@dataclass(frozen=True)
class Result:
    type: TensorType
    strides: tuple[int, ...]
    """They decide whether a later `reshape` or `contiguous` shares memory with its operand."""
    base: int | None
    """The place, among the tensor operands, of the one whose memory it shares."""
    is_base: bool
    """Whether it is that very operand, handed back."""


def map_tensors(arg: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(arg, torch.Tensor):
        return function(arg)
    if isinstance(arg, list):
        return [map_tensors(item, function) for item in arg]
    if isinstance(arg, tuple):
        return tuple(map_tensors(item, function) for item in arg)
    if isinstance(arg, dict):
        return {name: map_tensors(item, function) for name, item in arg.items()}
    return arg


def tensors_in(arg: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(arg, found.append)
    return found


def named_arguments(overload: Overload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by its name, defaults included."""
    formals = schema(overload).arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def takes_device(overload: Overload) -> bool:
    keywords = {formal.name for formal in schema(overload).arguments if formal.kwarg_only}
    return {"dtype", "device"} <= keywords


class Shapes:
    """Remembers each answer, since meta kernels are slow and layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def infer(self, overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's return value, with a `Result` in place of each tensor."""
        key = (overload, _key(args), _key(tuple(kwargs.items())))
        if key in self._known:
            return self._known[key]
        returned = _run_on_meta(overload, args, kwargs)
        if isinstance(returned, Result | list | tuple):
            self._known[key] = returned
        return returned


def _key(arg: Any) -> tuple[Any, ...]:
    if isinstance(arg, torch.Tensor):
        return arg.shape, arg.stride(), arg.dtype
    if isinstance(arg, list | tuple):
        return tuple(map(_key, arg))
    return type(arg), arg  # 1, 1.0 and True are equal, but promote differently.


def _run_on_meta(overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    def describe(result: torch.Tensor) -> Result:
        base = next((i for i, x in enumerate(operands) if shares_memory(x, result)), None)
        is_base = base is not None and result is operands[base]
        return Result(type_of(result), result.stride(), base, is_base)

    args, kwargs = map_tensors((args, kwargs), on_meta)
    operands = tensors_in((args, kwargs))
    args = tuple(_META if isinstance(arg, torch.device) else arg for arg in args)
    if takes_device(overload):
        kwargs["device"] = _META
        kwargs.pop("pin_memory", None)
    return map_tensors(overload(*args, **kwargs), describe)
