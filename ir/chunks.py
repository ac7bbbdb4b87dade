"""A loop over chunks, as it stands among the operators of a region.

`take_chunk` gives the current turn's part of a whole tensor. What follows from it exists for one
turn, until `join_chunks` writes it into a whole tensor or `sum_chunks` adds it to one. A region has
at most one loop, whose operators stand together.
"""

from dataclasses import dataclass

from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.operators import CHUNK_TOTALS


@dataclass(frozen=True)
class Loop:
    ops: tuple[Op, ...]
    locals: frozenset[Value]
    """The values of one turn."""
    totals: tuple[Value, ...]
    """The whole results, which exist from before the first turn."""
    length: int
    size: int
    """The last chunk may be shorter."""


def loop_in(region: Region) -> Loop | None:
    ops: list[Op] = []
    local: set[Value] = set()
    for op in region.ops:
        if op.kind == "take_chunk" or not local.isdisjoint(op.operands):
            ops.append(op)
            local.update(() if op.kind in CHUNK_TOTALS else op.results)
    if not ops:
        return None
    whole, dim, size = ops[0].args
    totals = tuple(op.result for op in ops if op.kind in CHUNK_TOTALS)
    return Loop(tuple(ops), frozenset(local), totals, whole.shape[dim], size)
