"""Views and matmuls, which copy or not by their operands' strides. PyTorch itself is asked."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.ir import aten
from shardwright.ir.footprint.tensors import Storage, Tensor
from shardwright.ir.graph import Op, Value, map_values
from shardwright.ir.torch_internals import TorchDispatchMode


@dataclass(frozen=True)
class _Observation:
    strides: tuple[tuple[int, ...], ...]
    is_view: bool
    """Whether the results lie in the first operand."""
    scratch: int


_observed: dict[str, _Observation] = {}


def run(op: Op, tensors: Mapping[Value, Tensor]) -> tuple[list[Tensor], int]:
    """An ATen operator's results, and the bytes that it needs besides them while it runs."""
    call = op.kind, op.args, tuple(op.kwargs.items())
    key = repr(map_values(call, lambda value: [value.shape, value.dtype, tensors[value].strides]))
    if key not in _observed:
        _observed[key] = _observe(op, tensors)
    seen, source = _observed[key], tensors[op.operands[0]].storage
    results = [
        Tensor(value.shape, strides, source if seen.is_view else Storage(value.type.nbytes))
        for value, strides in zip(op.results, seen.strides, strict=True)
    ]
    return results, seen.scratch


def _observe(op: Op, tensors: Mapping[Value, Tensor]) -> _Observation:
    operands = [
        torch.empty_strided(value.shape, tensors[value].strides, dtype=value.dtype, device="meta")
        for value in op.operands
    ]
    call = op.on(operands)
    with _Watcher(operands) as watcher:
        returned = aten.execute(op.kind, call.args, call.kwargs, device="meta")
    results = returned if isinstance(returned, list | tuple) else [returned]
    is_view = results[0].untyped_storage() is operands[0].untyped_storage()
    made = 0 if is_view else sum(value.type.nbytes for value in op.results)
    strides = tuple(result.stride() for result in results)
    return _Observation(strides, is_view, max(watcher.peak - made, 0))


class _Watcher(TorchDispatchMode):
    def __init__(self, operands: list[torch.Tensor]) -> None:
        super().__init__()
        self.peak = 0
        self._given = {operand.untyped_storage() for operand in operands}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self._given:
            self._made.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        return result
