"""What each instruction sends between ranks. `check`, `inspect` and the cost model all read this.

A new collective is a row in `IN_BLOCKS`, and a new instruction a row in `_OF_INSTRUCTIONS`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

import torch

from shardwright.ir import context, dispatch, muon
from shardwright.ir.chunks import loop_in
from shardwright.ir.extents import copied_elements, extent, staging
from shardwright.ir.graph import Op, Region
from shardwright.ir.messages import parcels
from shardwright.ir.operators import COLLECTIVES, is_started
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Message,
    Program,
    Stage,
    StartExchange,
    StopAtNan,
    SumCopies,
    SumReplicas,
    SumTied,
    Update,
    WaitExchange,
    has_gradients,
)
from shardwright.ir.strategy import DTYPES, Mesh

T = TypeVar("T")
WORLD = "all"
Purpose = Literal[
    "operator",
    "weights",
    "gradients",
    "message",
    "replicas",
    "tied",
    "copies",
    "nan",
    "update",
    "directions",
    "steps",
]


@dataclass(frozen=True)
class Ranks:
    """Those that take part: `size` ranks, `stride` apart on a mesh axis or in the `WORLD`."""

    axis: str
    size: int
    stride: int = 1
    stages: tuple[int, ...] = ()
    """Along `pp`, the stages themselves."""


@dataclass(frozen=True)
class Transfer:
    """One collective, send or receive, which every rank of a stage makes."""

    kind: str
    ranks: Ranks
    elements: int
    """Of the larger tensor, padding included. Where ranks differ, the most."""
    dtype: torch.dtype
    purpose: Purpose
    subject: Op | Bucket | Message | None = None
    by_rank: tuple[int, ...] = ()
    """Where ranks differ, the elements of the first few or all. One with none makes no call."""
    is_scaled: bool = False
    """In a loop's short last turn, the size is scaled from the types, which are a full turn's."""

    @property
    def is_started(self) -> bool:
        """Whether it is in a block, and awaited there before the next transfer or the end."""
        return isinstance(self.subject, Op) and is_started(self.subject)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class Arrival(WaitExchange):
    """A wait that knows what it waits for."""

    receives: tuple[Message, ...] = ()


def with_arrivals(instructions: Iterable[T]) -> Iterator[T | Arrival]:
    """The same instructions, as `Transfers.of` needs them: each `WaitExchange` is an `Arrival`."""
    in_flight: dict[int, tuple[Message, ...]] = {}
    for item in instructions:
        if isinstance(item, StartExchange):
            in_flight[item.peer] = item.receives
        yield Arrival(item.peer, in_flight[item.peer]) if isinstance(item, WaitExchange) else item


def likeness(item: object) -> Hashable:
    """Equal for instructions that differ only in their micro-batches."""
    if isinstance(item, Compute):
        return item.phase, item.call
    if isinstance(item, StartExchange):
        return item.peer, _channels(item.sends), _channels(item.receives)
    return (Arrival, item.peer, _channels(item.receives)) if isinstance(item, Arrival) else item


def _channels(messages: tuple[Message, ...]) -> Hashable:
    return tuple([(message.phase, message.cut) for message in messages])


InBlock = Callable[[Op, Mesh], list[Transfer]]


def _collective(elements: Callable[[Op, int], int]) -> InBlock:
    """For `kind(value, axis)`, given its elements on a number of ranks."""

    def transfers(op: Op, mesh: Mesh) -> list[Transfer]:
        x, axis = op.args
        ranks = Ranks(axis, mesh.size(axis))
        count, dtype = elements(op, ranks.size), x.dtype
        if op.kind == "all_gather" and not dtype.is_floating_point:  # It travels as bytes.
            count, dtype = count * dtype.itemsize, torch.uint8
        return [Transfer(op.kind, ranks, count, dtype, "operator", op)]

    return transfers


def _across_positions(op: Op, mesh: Mesh) -> list[Transfer]:
    ranks = Ranks(op.kwargs["axis"], op.kwargs["ranks"])
    sent = context.messages(op)
    return [Transfer(kind, ranks, n, dtype, "operator", op) for kind, n, dtype in sent]


def _to_experts(op: Op, mesh: Mesh) -> list[Transfer]:
    """Counts, or the rows of even routing."""
    sent, ranks = op.args[0].type, Ranks(dispatch.AXIS, mesh.ep)
    return [Transfer("all_to_all", ranks, sent.numel, sent.dtype, "operator", op)]


IN_BLOCKS: dict[str, InBlock] = {
    "all_reduce": _collective(lambda op, ranks: op.result.type.numel),
    "all_gather": _collective(lambda op, ranks: op.args[0].type.numel * ranks),
    "reduce_scatter": _collective(lambda op, ranks: op.result.type.numel * ranks),
    "all_to_all": _collective(lambda op, ranks: op.args[0].type.numel),
    **dict.fromkeys(context.COMMUNICATING, _across_positions),
    **dict.fromkeys(dispatch.COMMUNICATING, _to_experts),
}
"""The operators that communicate. Only a shard's type counts the padding."""


class Transfers:
    def __init__(self, program: Program) -> None:
        self._program, self._graph, self._mesh = program, program.graph, program.graph.mesh
        self._known: dict[tuple[int, Hashable], tuple[Transfer, ...]] = {}
        self._in_region = cache(lambda region: tuple(_in_region(region, self._mesh)))

    def of(self, stage: int, item: FlatInstruction) -> tuple[Transfer, ...]:
        """What an instruction issues, in order. A message among the subjects is micro-batch 0's."""
        if (key := (stage, likeness(item))) not in self._known:
            rule = _OF_INSTRUCTIONS.get(type(item))
            listed = rule(self, stage, item) if rule else ()
            self._known[key] = tuple(each for each in listed if each.ranks.size > 1)
        return self._known[key]

    def _of_compute(self, stage: int, compute: Compute) -> Iterable[Transfer]:
        assert compute.call is not None
        block = self._graph.block_of(self._graph.calls[compute.call])
        return self._in_region(block.phases[compute.phase])

    def _of_bucket(self, stage: int, move: BucketOp) -> Iterator[Transfer]:
        if (kind := move.action.removeprefix("start_")) in COLLECTIVES:
            bucket = self._stage(stage).bucket(str(move.bucket))
            size, mesh = extent(self._graph, bucket), self._mesh
            axis = bucket.axis(mesh)
            ranks = Ranks(axis, size.owners if bucket.zero else mesh.size(axis))
            if kind == "all_gather":
                yield Transfer(kind, ranks, size.whole, size.dtype, "weights", bucket)
            else:
                yield Transfer(kind, ranks, size.whole, DTYPES[bucket.reduce], "gradients", bucket)

    def _of_exchange(self, stage: int, exchange: StartExchange) -> Iterator[Transfer]:
        ranks = Ranks("pp", 2, stages=(stage, exchange.peer))
        for kind, messages in (("send", exchange.sends), ("receive", exchange.receives)):
            for message in (replace(message, micro_batch=0) for message in messages):
                for parcel in parcels(self._program, message.phase, message.cut):
                    yield Transfer(kind, ranks, parcel.sent, parcel.type.dtype, "message", message)

    def _of_arrival(self, stage: int, arrival: Arrival) -> Iterator[Transfer]:
        if axis := self._program.split_messages:
            for message in (replace(message, micro_batch=0) for message in arrival.receives):
                for parcel in parcels(self._program, message.phase, message.cut):
                    ranks, dtype = Ranks(axis, parcel.slices), parcel.type.dtype
                    yield Transfer("all_gather", ranks, parcel.buffer, dtype, "message", message)

    def _of_replicas(self, stage: int, _: SumReplicas) -> Iterator[Transfer]:
        for bucket in self._stage(stage).buckets:
            if bucket.group:
                axis = bucket.axis(self._mesh)
                ranks = Ranks(axis, self._mesh.size(axis) // bucket.group, bucket.group)
                yield from self._sum_slice(bucket, ranks, "replicas")

    def _of_tied(self, stage: int, tied: SumTied) -> Iterator[Transfer]:
        ranks = Ranks("pp", len(tied.stages), stages=tied.stages)
        return self._sum_slice(self._stage(stage).bucket(tied.bucket), ranks, "tied")

    def _of_copies(self, stage: int, copies: SumCopies) -> Iterator[Transfer]:
        """One message holds what a rank's ZeRO slices have of these gradients."""
        counts = copied_elements(self._graph, self._stage(stage), copies.axis)
        ranks = Ranks(copies.axis, self._mesh.size(copies.axis))
        if most := max(counts):
            uneven = counts if min(counts) < most else ()
            yield Transfer("all_reduce", ranks, most, torch.float32, "copies", by_rank=uneven)

    def _of_stop(self, stage: int, _: StopAtNan) -> Iterator[Transfer]:
        yield Transfer("all_reduce", Ranks(WORLD, self._mesh.world_size), 2, torch.int64, "nan")

    def _of_update(self, stage: int, _: Update) -> Iterator[Transfer]:
        world = Ranks(WORLD, self._mesh.world_size)
        yield Transfer("all_reduce", world, 2, torch.float32, "update")
        for each in muon.rounds(self._graph, self._stage(stage)):
            yield from (
                _of_muon(x, "directions") for x in each.exchanges if x.line.holds != "copies"
            )
            yield from (_of_muon(x, "steps") for x in reversed(each.exchanges))

    def _sum_slice(self, bucket: Bucket, ranks: Ranks, purpose: Purpose) -> Iterator[Transfer]:
        """A rank's slice of the summed gradients, which goes page by page if it is offloaded."""
        if has_gradients(self._graph, bucket):
            length = extent(self._graph, bucket).slice
            page = length if bucket.optimizer == "none" else self._page
            for start in range(0, length, page):
                elements = min(page, length - start)
                yield Transfer("all_reduce", ranks, elements, torch.float32, purpose, bucket)

    def _stage(self, index: int) -> Stage:
        return self._program.stages[index]

    @cached_property
    def _page(self) -> int:
        return staging(self._program).page


_OF_INSTRUCTIONS: dict[type, Callable[[Transfers, int, Any], Iterable[Transfer]]] = {
    Compute: Transfers._of_compute,
    BucketOp: Transfers._of_bucket,
    StartExchange: Transfers._of_exchange,
    Arrival: Transfers._of_arrival,
    SumReplicas: Transfers._of_replicas,
    SumTied: Transfers._of_tied,
    SumCopies: Transfers._of_copies,
    StopAtNan: Transfers._of_stop,
    Update: Transfers._of_update,
}


def _of_muon(exchange: muon.Exchange, purpose: Purpose) -> Transfer:
    line, first, most = exchange
    kind, uneven = (
        "all_gather" if line.holds == "copies" else "all_to_all",
        (first,) * (first < most),
    )
    return Transfer(kind, Ranks(*line[1:]), most, muon.DTYPE, purpose, by_rank=uneven)


def _in_region(region: Region, mesh: Mesh) -> Iterator[Transfer]:
    def of(ops: Iterable[Op]) -> list[Transfer]:
        return [each for op in ops if op.kind in IN_BLOCKS for each in IN_BLOCKS[op.kind](op, mesh)]

    loop = loop_in(region)
    for op in region.ops:
        if loop is None or op not in loop.ops:
            yield from of([op])
        elif op is loop.ops[0]:
            turn, (turns, rest) = of(loop.ops), divmod(loop.length, loop.size)
            yield from turn * turns
            for each in turn if rest else ():
                yield replace(each, elements=each.elements * rest // loop.size, is_scaled=True)
