"""Numbering a block's random operators. Each number seeds a stream of its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from shardwright.ir.graph import Op, Region
from shardwright.ir.operators import is_random


def number_streams(regions: Sequence[Region]) -> list[Region]:
    """Give a number to each random operator that has none yet."""
    taken = (op.stream for region in regions for op in region.ops if op.stream is not None)
    numbers = count(max(taken, default=-1) + 1)

    def numbered(op: Op) -> Op:
        return replace(op, stream=next(numbers)) if op.stream is None and is_random(op) else op

    return [replace(region, ops=tuple(map(numbered, region.ops))) for region in regions]
