"""The memory of the kernels among which `runtime/attention.py` chooses."""

from collections.abc import Mapping
from typing import Literal

import torch

from shardwright.ir.footprint.tensors import Tensor, fresh
from shardwright.ir.graph import Op, Value
from shardwright.ir.strategy import DeviceKind

_SEQUENCE_FIRST = 0, 2, 1, 3


def kernel(op: Op, device: DeviceKind) -> Literal["flash", "efficient", "plain"]:
    """Only the plain kernel makes the attention matrix, and it keeps it for the backward."""
    q = op.args[0]
    if device == "cpu":
        return "plain" if op.kwargs["dropout"] else "flash"
    return "efficient" if q.shape[-1] % 8 == 0 and q.dtype != torch.float64 else "plain"


def forward(
    op: Op, tensors: Mapping[Value, Tensor], device: DeviceKind
) -> tuple[list[Tensor], int]:
    (q, k, v, mask), (out, stats) = op.args[:4], op.results
    chosen = kernel(op, device)
    if chosen == "flash":
        return [fresh(out, tensors[q].order), fresh(stats)], 0
    if chosen == "efficient":
        return [fresh(out, _SEQUENCE_FIRST), fresh(stats)], _repeated(q, k) + _bias(mask, k)
    entries = _entries(q, k)
    matrix = entries * q.dtype.itemsize
    kept, dropped = (matrix + entries, matrix) if op.kwargs["dropout"] else (matrix, 0)
    future = q.shape[2] * k.shape[2] if op.kwargs["causal"] else 0
    scratch = (_repeated(q, k) or _batch_copy(v, tensors)) + matrix + dropped + future
    return [fresh(out), fresh(stats, nbytes=kept)], scratch


def backward(
    op: Op, tensors: Mapping[Value, Tensor], device: DeviceKind
) -> tuple[list[Tensor], int]:
    dy, q, k, _, mask = op.args[:5]
    chosen = kernel(op, device)
    gradients = [fresh(x, None if chosen == "plain" else _SEQUENCE_FIRST) for x in op.results]
    if chosen == "flash":
        return gradients, 0
    # Repeated keys and values have gradients of their own size, until those are summed.
    repeated = 2 * _repeated(q, k)
    if chosen == "efficient":
        return gradients, repeated + _bias(mask, k)
    matrices = 3 if op.kwargs["dropout"] else 2
    scratch = matrices * _entries(q, k) * q.dtype.itemsize + (repeated or _batch_copy(dy, tensors))
    return gradients, scratch


def _entries(q: Value, k: Value) -> int:
    return q.type.numel // q.shape[-1] * k.shape[2]


def _repeated(q: Value, k: Value) -> int:
    """Keys and values with a head for each query head, where they have fewer."""
    groups = q.shape[1] // k.shape[1]
    return 2 * groups * k.type.nbytes if groups > 1 else 0


def _batch_copy(x: Value, tensors: Mapping[Value, Tensor]) -> int:
    """A batched matmul needs batch and heads as one dimension."""
    return 0 if tensors[x].merges(2) else x.type.nbytes


def _bias(mask: Value | None, k: Value) -> int:
    """The mask, with rows padded to a multiple of 16."""
    keys = k.shape[2]
    return mask.type.nbytes // mask.shape[-1] * (keys + -keys % 16) if mask else 0
