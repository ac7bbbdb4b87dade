"""The communication that a Program asks of the first rank of a stage, in order."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from shardwright.ir import transfers
from shardwright.ir.program import BucketOp, FlatInstruction, Program, WaitExchange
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


def on_wire(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def transfer(kind: str, peer: int, dtype: torch.dtype, elements: int) -> Event:
    return Event(kind, (peer,), on_wire(dtype), elements)


def batch_awaited(peer: int) -> Event:
    return Event("wait for the exchange", (peer,))


class Traffic:
    """`axes` is the mesh in the order of its ranks."""

    def __init__(self, program: Program, index: int, axes: Sequence[tuple[str, int]]) -> None:
        self._program, self._index = program, index
        self._transfers = transfers.Transfers(program)
        self._mesh = replace(program.graph.mesh, axes=tuple(axes))
        self.rank = self._first_rank(index)

    def __iter__(self) -> Iterator[tuple[FlatInstruction, Event]]:
        known: dict[Hashable, list[Event]] = {}
        flat = list(unroll(self._program, self._program.stages[self._index]))
        for instruction, item in zip(flat, transfers.with_arrivals(flat), strict=True):
            if (key := transfers.likeness(item)) not in known:
                known[key] = list(self._events(item))
            for event in known[key]:
                yield instruction, event

    def _events(self, item: FlatInstruction) -> Iterator[Event]:
        if isinstance(item, WaitExchange):
            yield batch_awaited(self._first_rank(item.peer))
        elif isinstance(item, BucketOp) and item.action.startswith("wait_"):
            start: Any = item.action.replace("wait_", "start_")
            yield from map(Event.awaited, self._events(replace(item, action=start)))
        for each in self._transfers.of(self._index, item):
            elements = each.by_rank[0] if each.by_rank else each.elements
            dtype = on_wire(each.dtype) if each.purpose == "message" else each.dtype
            if each.kind == "shift":
                _, after, *_ = ring = self._ranks(each)
                yield transfer("receive", ring[-1], dtype, elements)
                yield transfer("send", after, dtype, elements)
                yield batch_awaited(ring[-1])
            elif elements or not each.by_rank:
                size = None if each.is_scaled else elements
                yield (event := Event(each.kind, self._ranks(each), dtype, size))
                yield from [event.awaited()] if each.is_started else ()

    def _ranks(self, each: transfers.Transfer) -> Ranks:
        group = each.ranks
        if group.axis == transfers.WORLD:
            return tuple(range(group.size))
        if group.stages:
            ranks = tuple(map(self._first_rank, group.stages))
            is_pair = each.kind in ("send", "receive")
            return tuple(rank for rank in ranks if rank != self.rank) if is_pair else ranks
        places = range(0, group.size * group.stride, group.stride)
        return tuple(self.rank + self._mesh.offset(group.axis, place) for place in places)

    def _first_rank(self, stage: int) -> int:
        return stage * self._mesh.stride("pp")
