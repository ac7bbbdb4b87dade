"""Everything that a training step communicates, with its size, its count and its reason."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import torch

from shardwright.compiler.inspect.names import family
from shardwright.compiler.inspect.reasons import Reason, explain
from shardwright.compiler.inspect.selection import Selection
from shardwright.ir import paths
from shardwright.ir.extents import copied_parts
from shardwright.ir.graph import Op, Phase
from shardwright.ir.program import (
    Bucket,
    Compute,
    FlatInstruction,
    Instruction,
    Message,
    Program,
    Run,
    Stage,
)
from shardwright.ir.transfers import Purpose, Transfer, Transfers, likeness, with_arrivals
from shardwright.ir.unroll import unroll

_WHY: dict[Purpose, str] = {
    "gradients": "each rank has the gradients of other samples",
    "replicas": "each ZeRO group has summed only its own gradients",
    "tied": "several stages use this weight, and each has a partial gradient",
    "copies": "every rank has a copy of these weights, and a partial gradient",
    "nan": "all ranks agree on the first result that is not finite",
    "update": "the loss and the gradient norm, for clipping",
    "directions": "each of Muon's matrices comes together on the rank that orthogonalises it",
    "steps": "Muon's updates go back to the ranks that own their parts",
}


@dataclass(frozen=True)
class Collective:
    """Calls that are alike, as each rank of one stage makes them."""

    stage: int
    kind: str
    """`all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `shift`, `send` or `receive`."""
    axis: str
    """The mesh axis along which the group lies, or `all`."""
    ranks: int
    nbytes: int
    """Of one call, padding included: what an all-gather fills, and a reduce-scatter sums."""
    count: int
    """In one step."""
    why: str
    names: tuple[str, ...] = ()
    """The modules or buckets that it serves."""
    phase: Phase | None = None
    """For one inside a block, and for a message."""
    source: str = ""
    """The model's file and line, for one inside a block."""
    stride: int = 1
    """How far apart the group's ranks are on the axis."""
    peers: tuple[int, ...] = ()
    """The other stages, for a group along `pp`."""
    is_uneven: bool = False
    """Ranks differ in their bytes; `nbytes` is the most, and one that has none makes no call."""


def list_collectives(program: Program, selection: Selection | None = None) -> list[Collective]:
    """Stage by stage, in the order of their first calls. Layers that are alike share a row."""
    selection = selection or Selection()
    lister = _Lister(program, selection)
    rows: dict[Collective, Collective] = {}
    for stage in selection.stages(program):
        for row in lister.of_stage(stage):
            key = replace(row, count=0, names=tuple(map(family, row.names)))
            if earlier := rows.get(key):
                names = tuple(dict.fromkeys(earlier.names + row.names))
                row = replace(row, count=earlier.count + row.count, names=names)
            rows[key] = row
    return [row for row in rows.values() if row.nbytes]


class _Lister:
    def __init__(self, program: Program, selection: Selection) -> None:
        self.program, self.graph, self.selection = program, program.graph, selection
        self.transfers = Transfers(program)
        self.reasons = cache(lambda block: {(r.phase, r.op): r for r in explain(block)})

    def of_stage(self, stage: int) -> Iterator[Collective]:
        counts: Counter[Hashable] = Counter()
        examples: dict[Hashable, FlatInstruction] = {}
        held = self.program.stages[stage]
        for step, count in _alike(held, self.program.micro_batches):
            for item in unroll(self.program, replace(held, step=(step,))):
                examples.setdefault(key := likeness(item), item)
                counts[key] += count
        for key, item in examples.items():
            for transfer in _whole_messages(self.transfers.of(stage, item)):
                if row := self._explained(_row(stage, transfer, counts[key]), transfer, item):
                    yield row

    def _explained(
        self, row: Collective, transfer: Transfer, item: FlatInstruction
    ) -> Collective | None:
        """With its reason and what it serves. None if that is not selected."""
        served: tuple[str, ...] = ()
        match transfer.subject, item:
            case Op() as op, Compute(phase, int(index)):
                call = self.graph.calls[index]
                reason: Reason = self.reasons(self.graph.block_of(call))[phase, op]
                origin = reason.origin
                served = (paths.absolute(origin.module, call.module),)
                source = f"{origin.file}:{origin.line}" if origin.file else ""
                names = (served[0] or call.name,)
                row = replace(row, why=reason.text, names=names, phase=phase, source=source)
            case Bucket() as bucket, _:
                served = bucket.parameters
                row = replace(row, why=_why_of_bucket(transfer, bucket), names=(bucket.name,))
            case Message() as message, _:
                row = replace(row, why=self._why_of_message(row, message), phase=message.phase)
            case _ if transfer.purpose == "copies":
                buckets = self.program.stages[row.stage].buckets
                served = tuple(n for b in buckets for n in copied_parts(self.graph, b, row.axis))
                row = replace(row, names=served)
        is_selected = self.selection.module is None or any(map(self.selection.has, served))
        return row if is_selected else None

    def _why_of_message(self, row: Collective, message: Message) -> str:
        what = "activations" if message.phase == "forward" else "gradients"
        cut = f"the cut before {self.graph.calls[self.graph.calls_in(message.cut + 1)[0]].name}"
        if row.kind == "all_gather":
            return f"each rank received only a slice of the {what} at {cut}"
        return f"{what} cross {cut}"


def _row(stage: int, transfer: Transfer, count: int) -> Collective:
    ranks, why = transfer.ranks, _WHY.get(transfer.purpose, "")
    row = Collective(stage, transfer.kind, ranks.axis, ranks.size, transfer.nbytes, count, why)
    peers = tuple(other for other in ranks.stages if other != stage)
    return replace(row, stride=ranks.stride, peers=peers, is_uneven=bool(transfer.by_rank))


def _whole_messages(transfers: tuple[Transfer, ...]) -> Iterator[Transfer]:
    """The tensors of a message go in one batch, so they count as one call."""
    for (kind, _), group in groupby(transfers, lambda each: (each.kind, each.subject)):
        first, *others = group
        if first.purpose == "message" and kind != "all_gather":
            nbytes = sum(each.nbytes for each in (first, *others))
            yield replace(first, elements=nbytes, dtype=torch.uint8)
        else:
            yield from (first, *others)


def _why_of_bucket(transfer: Transfer, bucket: Bucket) -> str:
    zero = f"ZeRO-{bucket.zero}"
    if transfer.purpose == "weights":
        when = "for each use" if bucket.transient_weights else "once in a step"
        return f"{zero} gathers the weights' slices {when}"
    if transfer.kind == "reduce_scatter":
        return f"{zero} sums the gradients, and a rank keeps only the slice that it updates"
    return _WHY[transfer.purpose]


def _alike(stage: Stage, micro_batches: int) -> list[tuple[Instruction, int]]:
    """One of each kind of instruction and its count, so that a long step is not unrolled."""
    kinds: dict[Hashable, list[Instruction]] = {}
    for item in with_arrivals(stage.step):
        if isinstance(item, Run):
            ends = item.micro_batch == 0, item.micro_batch == micro_batches - 1
            kinds.setdefault((item.phase, item.chunk, ends), []).append(item)
        else:
            kinds.setdefault(likeness(item), []).append(item)
    return [(items[0], len(items)) for items in kinds.values()]
