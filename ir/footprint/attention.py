"""The memory of the kernels among which `runtime/attention.py` chooses."""

from collections.abc import Mapping
from typing import Literal

import torch

from shardwright.ir.footprint.tensors import Tensor, dense_strides, fresh
from shardwright.ir.graph import Op, Value
from shardwright.ir.strategy import DeviceKind

SEQUENCE_FIRST = 0, 2, 1, 3


def kernel(op: Op, device: DeviceKind) -> Literal["flash", "efficient", "plain"]:
    """Only the plain kernel makes the attention matrix, and it keeps it for the backward.

    A GPU is taken to be Ampere or later. cuDNN's kernel counts as flash, whose tensors it has.
    """
    q, k, _, mask = op.args[1:5] if op.kind.endswith("_backward") else op.args[:4]
    features, dropout = q.shape[-1], op.kwargs["dropout"]
    if device == "cpu":
        return "plain" if dropout else "flash"
    if features % 8 or q.dtype == torch.float64 or dropout == 1:
        return "plain"
    is_skewed = op.kwargs["causal"] and q.shape[2] != k.shape[2]
    if mask is not None or q.dtype == torch.float32 or is_skewed:
        return "efficient"
    return "flash" if features <= 192 or (features == 256 and not dropout) else "efficient"


def forward(
    op: Op, tensors: Mapping[Value, Tensor], device: DeviceKind
) -> tuple[list[Tensor], int]:
    (q, k, v, mask), (out, stats) = op.args[:4], op.results
    chosen = kernel(op, device)
    if chosen == "flash":
        return [fresh(out, tensors[q].order), fresh(stats)], 0
    if chosen == "efficient":
        return [fresh(out, SEQUENCE_FIRST), fresh(stats)], _repeated(q, k) + _bias(mask, k)
    entries = _entries(q, k)
    matrix = entries * q.dtype.itemsize
    kept, dropped = (matrix + entries, matrix) if op.kwargs["dropout"] else (matrix, 0)
    future = q.shape[2] * k.shape[2] if op.kwargs["causal"] else 0
    scratch = (_repeated(q, k) or _batch_copy(v, tensors)) + matrix + dropped + future
    return [fresh(out), fresh(stats, nbytes=kept)], scratch


def backward(
    op: Op, tensors: Mapping[Value, Tensor], device: DeviceKind
) -> tuple[list[Tensor], int]:
    dy, q, k, v, mask, out = op.args[:6]
    chosen = kernel(op, device)
    gradients = [fresh(x, None if chosen == "plain" else SEQUENCE_FIRST) for x in op.results]
    if chosen == "flash" and device == "cpu":
        return gradients, 0
    sums = 4 * q.type.numel  # A GPU's kernels add up the queries' gradient in fp32.
    if chosen == "flash":
        orders = [tensors[x].order for x in (q, k, v)]
        copies = sum(_sequence_first_copy(x, tensors) for x in (dy, out))
        # It reads grouped heads in place, but writes a gradient for each query head.
        return list(map(fresh, op.results, orders)), sums + _repeated(q, k) + copies
    # Repeated keys and values have gradients of their own size, until those are summed.
    repeated = 2 * _repeated(q, k)
    if chosen == "efficient":
        return gradients, sums + repeated + _bias(mask, k) + _sequence_first_copy(dy, tensors)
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


def _sequence_first_copy(x: Value, tensors: Mapping[Value, Tensor]) -> int:
    found, wanted = tensors[x].strides, dense_strides(x.shape, SEQUENCE_FIRST)
    fits = all(a == b or size == 1 for a, b, size in zip(found, wanted, x.shape, strict=True))
    return 0 if fits else x.type.nbytes


def _bias(mask: Value | None, k: Value) -> int:
    """The mask, with rows padded to a multiple of 16."""
    keys = k.shape[2]
    return mask.type.nbytes // mask.shape[-1] * (keys + -keys % 16) if mask else 0
