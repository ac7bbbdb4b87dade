"""What each instruction of a stage sends between ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

from shardwright.ir import muon
from shardwright.ir.extents import copied_elements, extent, staging
from shardwright.ir.messages import parcels
from shardwright.ir.operators import COLLECTIVES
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
from shardwright.ir.strategy import DTYPES
from shardwright.ir.transfers.blocks import in_region
from shardwright.ir.transfers.transfer import WORLD, Purpose, Ranks, Transfer

T = TypeVar("T")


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


class Transfers:
    def __init__(self, program: Program) -> None:
        self._program, self._graph, self._mesh = program, program.graph, program.graph.mesh
        self._known: dict[tuple[int, Hashable], tuple[Transfer, ...]] = {}
        self._in_region = cache(lambda region: tuple(in_region(region, self._mesh)))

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
