"""How large a bucket's flat buffers are, and the pieces in which offloaded data moves."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from shardwright.ir.graph import Graph
from shardwright.ir.program import Bucket, Program, SavedOp, Stage, Sweep
from shardwright.ir.strategy import Offload, Tier
from shardwright.ir.types import COPY

ALIGNMENT = 16
"""Tensors and slices start at multiples of this many elements, as in the runtime."""
GLOO_INBOX = 2**21
DISK_BLOCK = 4096
"""The runtime has these too: `collectives.INBOX` and `disk.BLOCK`."""
LARGEST_PAGE = 2**22 - DISK_BLOCK
"""Pinned memory is rounded up to a power of two, and a buffer has three blocks besides its page."""
_PAGE_UNIT = DISK_BLOCK // 2
"""So that a page of 16-bit numbers is whole disk blocks."""
_LANES = 4


@dataclass(frozen=True)
class Extent:
    """Sizes in elements, padding included."""

    whole: int
    owners: int
    trained: int
    """Trained parameters come first, and only they have moments."""
    dtype: torch.dtype

    @property
    def slice(self) -> int:
        return self.whole // self.owners

    def owned(self, part: range, rank: int) -> int:
        """How many of these elements are in the slice of a data-parallel rank."""
        first = rank % self.owners * self.slice
        return max(0, min(part.stop, first + self.slice) - max(part.start, first))


def extent(graph: Graph, bucket: Bucket) -> Extent:
    held = [p for name in bucket.parameters if (p := graph.parameters[name]).role != "buffer"]
    owners = (bucket.group or bucket.holders(graph.mesh)) if bucket.zero else 1
    used = sum(_round_up(p.type.numel, ALIGNMENT) for p in held)
    trained = sum(_round_up(p.type.numel, ALIGNMENT) for p in held if p.role == "trainable")
    dtype = held[0].type.dtype if held else torch.float32
    return Extent(_round_up(used, ALIGNMENT * owners), owners, trained, dtype)


def trained_parts(graph: Graph, bucket: Bucket) -> dict[str, range]:
    """Where in the flat buffer each trained parameter lies."""
    parts, start = {}, 0
    for parameter in map(graph.parameters.__getitem__, bucket.parameters):
        if parameter.role == "trainable":
            parts[parameter.name] = range(start, start + parameter.type.numel)
            start += _round_up(parameter.type.numel, ALIGNMENT)
    return parts


def copied_parts(graph: Graph, bucket: Bucket, axis: str) -> dict[str, range]:
    """The same for the gradients that await a sum over `axis`."""
    parts = trained_parts(graph, bucket).items()
    return {name: at for name, at in parts if graph.parameters[name].type.placement(axis) is COPY}


def copied_elements(graph: Graph, stage: Stage, axis: str) -> tuple[int, ...]:
    """How many elements of those gradients the first data-parallel ranks have in their slices.

    The other ranks repeat these.
    """
    held: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for bucket in stage.buckets:
        size, ep = extent(graph, bucket), graph.mesh.ep if bucket.experts else 1
        for part in filter(None, copied_parts(graph, bucket, axis).values()):
            for rank in range(part[0] // size.slice, part[-1] // size.slice + 1):
                held[size.owners, ep][rank] += size.owned(part, rank)
    cp, period = graph.mesh.size("cp"), math.lcm(*(owners * ep for owners, ep in held))
    return tuple(
        sum(
            counts[(rank // (ep * cp) * cp + rank % cp) % owners]
            for (owners, ep), counts in held.items()
        )
        for rank in range(period if graph.mesh.ep == 1 else graph.mesh.data_ranks)
    )


@dataclass(frozen=True)
class Staging:
    """Offloaded data moves page by page, on a few threads that each reuse their own buffers."""

    page: int = LARGEST_PAGE
    """In elements. A buffer holds a page of fp32."""
    lanes: int = 0
    buffers: int = 0
    """Pinned, in each lane."""
    device_buffers: int = 0
    """In each lane, for offloaded master weights that are stepped on the device."""


def offloaded(program: Program) -> Offload:
    """The tiers that a program's instructions use."""
    buckets = [bucket for stage in program.stages for bucket in stage.buckets]
    moves = (
        move
        for stage in program.stages
        for routine in stage.routines
        for item in routine.body
        for move in (item.body if isinstance(item, Sweep) else [item])
    )
    none: Tier = "none"
    return Offload(
        optimizer=next((b.optimizer for b in buckets if b.optimizer != none), none),
        params=next((b.params for b in buckets if b.params != none), none),
        activations=next((move.tier for move in moves if isinstance(move, SavedOp)), none),
    )


def staging(program: Program) -> Staging:
    graph, tiers = program.graph, offloaded(program)
    if tiers == Offload():
        return Staging()
    extents = [extent(graph, bucket) for stage in program.stages for bucket in stage.buckets]
    largest = max(each.slice for each in extents)
    if tiers.activations != "none":
        outputs = (value for block in graph.blocks.values() for value in block.forward.outputs)
        largest = max(largest, *(value.type.numel for value in outputs))
    has_fp32 = any(each.trained and each.dtype == torch.float32 for each in extents)
    masters_stream = tiers.params != "none" and has_fp32
    return Staging(
        page=min(LARGEST_PAGE, _round_up(-(-largest // _LANES), _PAGE_UNIT)),
        lanes=_LANES,
        # A step on disk needs a page each of gradients, master weights and two moments.
        buffers=4 if tiers.optimizer == "nvme" else 2 if tiers.params == "nvme" else 1,
        device_buffers=int(masters_stream and tiers.optimizer == "none"),
    )


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
