"""The communication that a Program asks of the first rank of a stage, in order."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from shardwright.ir.chunks import loop_in
from shardwright.ir.extents import copied_parts, extent, staging
from shardwright.ir.graph import Op, Region
from shardwright.ir.operators import COLLECTIVES
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Message,
    Program,
    StartExchange,
    StopAtNan,
    SumCopies,
    SumReplicas,
    SumTied,
    Update,
    WaitExchange,
    has_gradients,
    message_types,
)
from shardwright.ir.strategy import DTYPES
from shardwright.ir.unroll import unroll

Ranks = tuple[int, ...]


class Event(NamedTuple):
    """A collective, a send or a receive, or the wait for one that was only started."""

    kind: str
    ranks: Ranks
    """The group, or the peer."""
    dtype: torch.dtype | None = None
    elements: int | None = None
    """Of the larger tensor. None where the Program does not say."""

    def admits(self, recorded: "Event") -> bool:
        return self == recorded or (self.elements is None and self[:3] == recorded[:3])

    def awaited(self) -> "Event":
        return self._replace(kind=f"wait for {self.kind}")

    def __str__(self) -> str:
        size = "" if self.elements is None else f"{self.elements:,} "
        data = f" of {size}{str(self.dtype).removeprefix('torch.')}" if self.dtype else ""
        ranks = self.ranks if len(self.ranks) <= 4 else (*self.ranks[:2], "...", self.ranks[-1])
        return f"{self.kind}{data} with rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def transfer(kind: str, peer: int, dtype: torch.dtype, elements: int) -> Event:
    return Event(kind, (peer,), torch.uint8 if dtype == torch.bool else dtype, elements)


def batch_awaited(peer: int) -> Event:
    return Event("wait for the exchange", (peer,))


class Traffic:
    """`axes` is the mesh in the order of its ranks."""

    def __init__(self, program: Program, index: int, axes: Sequence[tuple[str, int]]) -> None:
        self._program, self._graph, self._stage = program, program.graph, program.stages[index]
        self._sizes = dict(axes)
        sizes = list(self._sizes.values())
        self._strides = {name: math.prod(sizes[n + 1 :]) for n, name in enumerate(self._sizes)}
        self._world = tuple(range(math.prod(sizes)))
        self.rank = self._first_rank(index)

    def __iter__(self) -> Iterator[tuple[FlatInstruction, Event]]:
        in_region = cache(lambda region: list(self._in_region(region)))
        for instruction in unroll(self._program, self._stage):
            if isinstance(instruction, Compute) and instruction.call is not None:
                block = self._graph.block_of(self._graph.calls[instruction.call])
                events = in_region(block.phases[instruction.phase])
            else:
                events = list(self._events(instruction))
            for event in events:
                yield instruction, event

    def _first_rank(self, stage: int) -> int:
        return stage * self._strides.get("pp", 0)

    def _line(self, axis: str, count: int | None = None, step: int = 1) -> Ranks:
        places = range(0, count or self._sizes[axis], step)
        return tuple(self.rank + place * self._strides[axis] for place in places)

    def _in_region(self, region: Region) -> Iterator[Event]:
        loop = loop_in(region)
        for op in region.ops:
            if loop is None or op not in loop.ops:
                yield from self._of_operators([op])
            elif op is loop.ops[0]:
                turn = self._of_operators(loop.ops)
                yield from turn * (loop.length // loop.size)
                if loop.length % loop.size:  # The types are those of a full chunk.
                    yield from (event._replace(elements=None) for event in turn)

    def _of_operators(self, ops: Sequence[Op]) -> list[Event]:
        return [
            Event(op.kind, self._line(axis), x.dtype, max(x.type.numel, op.result.type.numel))
            for op in ops
            if op.kind in COLLECTIVES
            for x, axis in [op.args]
        ]

    def _events(self, instruction: FlatInstruction) -> Iterator[Event]:
        match instruction:
            case BucketOp(action, name) if action.endswith(tuple(COLLECTIVES)):
                moment, _, kind = action.partition("_")
                event = self._of_bucket(kind, self._stage.bucket(str(name)))
                yield event if moment == "start" else event.awaited()
            case StartExchange(peer, sends, receives):
                yield from self._transfers("send", peer, sends)
                yield from self._transfers("receive", peer, receives)
            case WaitExchange(peer):
                yield batch_awaited(self._first_rank(peer))
            case SumTied(name, stages):
                yield from self._sum(self._stage.bucket(name), tuple(map(self._first_rank, stages)))
            case SumReplicas():
                for bucket in self._stage.buckets:
                    if bucket.group and has_gradients(self._graph, bucket):
                        yield from self._sum(bucket, self._line("dp", step=bucket.group))
            case SumCopies(axis):
                if owned := sum(self._copied(bucket, axis) for bucket in self._stage.buckets):
                    yield Event("all_reduce", self._line(axis), torch.float32, owned)
            case StopAtNan() if len(self._world) > 1:
                yield Event("all_reduce", self._world, torch.int64, 2)
            case Update() if len(self._world) > 1:
                yield Event("all_reduce", self._world, torch.float32, 2)

    def _of_bucket(self, kind: str, bucket: Bucket) -> Event:
        size = extent(self._graph, bucket)
        dtype = size.dtype if kind == "all_gather" else DTYPES[bucket.reduce]
        return Event(kind, self._line("dp", bucket.group), dtype, size.whole)

    def _transfers(self, kind: str, peer: int, messages: Sequence[Message]) -> Iterator[Event]:
        for message in messages:
            for type in message_types(self._graph, message.phase, message.cut):
                yield transfer(kind, self._first_rank(peer), type.dtype, type.numel)

    def _sum(self, bucket: Bucket, ranks: Ranks) -> Iterator[Event]:
        length = extent(self._graph, bucket).slice
        page = length if bucket.optimizer == "none" else staging(self._program).page
        for start in range(0, length, page):
            yield Event("all_reduce", ranks, torch.float32, min(page, length - start))

    def _copied(self, bucket: Bucket, axis: str) -> int:
        """The elements in a bucket's first slice whose gradients await a sum over `axis`."""
        size, parts = extent(self._graph, bucket), copied_parts(self._graph, bucket, axis)
        return sum(size.owned(part, 0) for part in parts.values())
