"""Padding masks, made again by each segment that reads them.

Every stage has the micro-batch, so a mask need not cross a cut, and the first layer, in whose name
a shared mask is made, stays equal to the others.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.ir.builder import Builder, substitute
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.operators import LEAVES, PADDING_FIELDS
from shardwright.passes import dataflow
from shardwright.passes.fold.segments import Segment


def with_own_masks(segments: Sequence[Segment], flat: Region, fixed: set[Value]) -> list[Segment]:
    """`fixed` holds the constants of `flat`, the trace that the segments divide."""

    def is_source(op: Op) -> bool:
        return op.result in fixed or (op.kind == "batch" and op.args[0] in PADDING_FIELDS)

    masks = dataflow.derived_from(flat, is_source) - fixed
    makers = {
        value: op
        for op in flat.ops
        if op.kind not in LEAVES and masks.issuperset(op.results)
        if set(op.results).isdisjoint(flat.outputs)
        for value in op.results
    }
    return [_with_masks(segment, makers) for segment in segments]


def _with_masks(segment: Segment, makers: dict[Value, Op]) -> Segment:
    b = Builder()
    made: dict[Value, Value] = {}

    def supply(op: Op, module: str) -> None:
        for value in op.operands:
            if value in makers and value not in made:
                maker = makers[value]
                supply(maker, module)
                b.clone(replace(maker, origin=replace(maker.origin, module=module)), made)

    for op in segment.ops:
        if makers.keys().isdisjoint(op.results):
            supply(op, op.origin.module)
            b.append(substitute(op, made))
    return Segment(segment.layer, b.ops)
