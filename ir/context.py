"""The operators of context parallelism. `runtime/zigzag.py` and `ring.py` say what they compute.

Like dp, cp is in no type: its ranks run the same graph on other positions, and the gradient of
whatever they all hold is a partial one. Each operator names its `axis`, and that axis's `ranks`.
"""

from collections.abc import Callable

import torch

from shardwright.ir.graph import Op, Value
from shardwright.ir.types import TensorType

AXIS = "cp"
OWN_POSITIONS = "own_positions"
"""The operator, and the start of the name of each constant that it makes."""

COLLECTIVES = {
    "gather_positions": "all_gather",
    "scatter_positions": "reduce_scatter",
    "to_heads": "all_to_all",
    "to_positions": "all_to_all",
    "sum_parts": "all_reduce",
}
"""The collective that each of these operators is, but for the order of its elements."""

TRANSPOSES = {
    "gather_positions": "scatter_positions",
    "to_heads": "to_positions",
    "to_positions": "to_heads",
}
"""The backward of each, on the same further arguments."""

RINGS = frozenset({"ring_attention", "ring_attention_backward"})
"""They take the arguments of `attention` and its backward, with no mask and no dropout."""

COMMUNICATING = frozenset(COLLECTIVES) | RINGS


def _scaled(x: Value, ranks: int, more: int | None, fewer: int | None) -> tuple[TensorType]:
    shape = list(x.shape)
    if more is not None:
        shape[more] *= ranks
    if fewer is not None:
        shape[fewer], rest = divmod(shape[fewer], ranks)
        if rest:
            raise ValueError(f"dimension {fewer} of {x.shape} does not divide among {ranks} ranks")
    return (TensorType(tuple(shape), x.dtype),)


SIGNATURES: dict[str, Callable[..., tuple[TensorType, ...]]] = {
    OWN_POSITIONS: lambda length, device, axis, ranks: (
        TensorType((length // ranks,), torch.int64),
    ),
    "gather_positions": lambda x, dim, axis, ranks: _scaled(x, ranks, more=dim, fewer=None),
    "scatter_positions": lambda x, dim, axis, ranks: _scaled(x, ranks, more=None, fewer=dim),
    "to_heads": lambda x, group, axis, ranks: _scaled(x, ranks, more=2, fewer=1),
    "to_positions": lambda x, group, axis, ranks: _scaled(x, ranks, more=1, fewer=2),
    "sum_parts": lambda x, axis, ranks: _scaled(x, ranks, more=None, fewer=None),
}


def parcel_bytes(ring: Op) -> tuple[int, int]:
    """Of a rank's keys and values, and of their gradients where those travel too."""
    is_forward = ring.kind == "ring_attention"
    keys = ring.args[1 if is_forward else 2].type
    return 2 * keys.nbytes, 0 if is_forward else 2 * keys.numel * torch.float32.itemsize


def messages(op: Op) -> list[tuple[str, int, torch.dtype]]:
    """The kind, elements and dtype of each transfer. In a `shift`, a rank sends to the next."""
    if op.kind in COLLECTIVES:
        x = op.args[0]
        return [(COLLECTIVES[op.kind], max(x.type.numel, op.result.type.numel), x.dtype)]
    (pair, sums), ranks = parcel_bytes(op), op.kwargs["ranks"]
    sizes = (pair * (turn + 1 < ranks) + sums * (turn > 1) for turn in range(ranks + 1))
    return [("shift", size, torch.uint8) for size in sizes if size]
