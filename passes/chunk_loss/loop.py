"""Putting the operators that touch logits into a loop over chunks of positions."""

from dataclasses import replace
from typing import Any

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.types import LOCAL, Shard, TensorType
from shardwright.passes.chunk_loss.positions import Positions, over_logits


def in_chunks(region: Region, size: int) -> Region:
    inside = over_logits(region)
    if not inside:
        return region
    end = region.ops.index(list(inside)[-1])
    before, after = [], []
    follows = {result for op in inside for result in op.results}
    for index, op in enumerate(region.ops):
        if op in inside:
            continue
        if index < end and follows.isdisjoint(op.operands):
            before.append(op)
        else:
            after.append(op)
            follows.update(op.results)

    # A later phase repeats what it needs of the loop, so only this one can want a whole result.
    wanted = {*region.outputs, *(operand for op in after for operand in op.operands)}
    loop = _LoopBuilder(size)
    for op, positions in inside.items():
        loop.add(op, positions)
        for result, shard in zip(op.results, positions.results, strict=True):
            if result in wanted:
                loop.make_whole(result, shard)
    ops = (*before, *loop.before.ops, *loop.body.ops, *loop.after.ops, *after)
    return replace(region, ops=ops)


class _LoopBuilder:
    def __init__(self, size: int) -> None:
        self.size = size
        self.before, self.body, self.after = Builder(), Builder(), Builder()
        self.chunks: dict[tuple[Value, Shard | None], Value] = {}

    def add(self, op: Op, positions: Positions) -> None:
        self.before.origin = self.body.origin = self.after.origin = op.origin
        pairs = zip(op.operands, positions.operands, strict=True)
        local = op.on([self._chunk(value, shard) if shard else value for value, shard in pairs])
        results = []
        for result, shard in zip(op.results, positions.results, strict=True):
            results.append(Value(self._type(result, shard), result.name))
            self.chunks[result, shard] = results[-1]
        self.body.append(replace(_for_any_length(local, positions), results=tuple(results)))

    def make_whole(self, value: Value, shard: Shard | None) -> None:
        """Define `value` again, from its chunks."""
        part = self.chunks[value, shard]
        part.name = _chunk_name(value)
        if part.type.placements:  # Even a partial sum may be joined or added up, rank by rank.
            part = self.body("retag", part)
            assert all(placement is LOCAL for _, placement in part.type.placements)
        if shard is None:
            whole = self.body("sum_chunks", part)
        elif _is_plain(shard):
            whole = self.body("join_chunks", part, shard.dim, shard.tiling.units)
        else:
            part = self.body("reshape", part, _unflattened(value, shard, -1))
            whole = self.body("join_chunks", part, shard.dim + 1, shard.tiling.units)
        whole.name, last = value.name, self.body
        if whole.shape != value.shape:
            self.after("reshape", whole, value.shape)
            last = self.after
        elif whole.dtype != value.dtype:
            self.after("to", whole, value.dtype)
            last = self.after
        last.ops[-1] = replace(last.ops[-1], results=(value,))

    def _chunk(self, value: Value, shard: Shard) -> Value:
        if (value, shard) not in self.chunks:
            if _is_plain(shard):
                part = self.body("take_chunk", value, shard.dim, self.size)
            else:
                whole = self.before(
                    "reshape", value, _unflattened(value, shard, shard.tiling.units)
                )
                part = self.body("take_chunk", whole, shard.dim + 1, self.size)
                part = self.body("reshape", part, _with(value.shape, shard.dim, -1))
            part.type, part.name = self._type(value, shard), _chunk_name(value)
            self.chunks[value, shard] = part
        return self.chunks[value, shard]

    def _type(self, value: Value, shard: Shard | None) -> TensorType:
        if shard is None:
            return value.type
        length = replace(shard.tiling, units=self.size).size
        return replace(value.type, shape=_with(value.shape, shard.dim, length))


def _chunk_name(whole: Value) -> str:
    return f"{whole.name or 'x'}_chunk"


def _is_plain(shard: Shard) -> bool:
    """Whether the positions have a dimension to themselves, not merged with the batch's."""
    return shard.tiling.size == shard.tiling.units


def _with(shape: tuple[int, ...], dim: int, *sizes: int) -> tuple[int, ...]:
    return *shape[:dim], *sizes, *shape[dim + 1 :]


def _unflattened(value: Value, shard: Shard, positions: int) -> tuple[int, ...]:
    (width,) = shard.tiling.widths
    return _with(value.shape, shard.dim, shard.tiling.repeats, positions, width)


def _for_any_length(op: Op, positions: Positions) -> Op:
    """The same operator with no size among its arguments that the last chunk would not have."""
    args: tuple[Any, ...]
    if op.kind in ("reshape", "expand"):
        (shard,) = filter(None, positions.results)
        return replace(op, args=(op.args[0], _with(op.result.shape, shard.dim, -1), *op.args[2:]))
    if op.kind == "slice_backward":
        x, shape, dim, start, _, _ = op.args
        dim, start = dim % x.ndim, start or 0
        untouched = (0, 0) * (x.ndim - 1 - dim)
        args = x, (*untouched, start, shape[dim] - start - x.shape[dim]), 0
        return replace(op, kind="constant_pad_nd", args=args)
    return op
