"""Everything that a training step communicates, with its size, its count and its reason."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from shardwright.compiler.inspect.names import family
from shardwright.compiler.inspect.reasons import Reason, explain
from shardwright.compiler.inspect.selection import Selection
from shardwright.ir import paths
from shardwright.ir.chunks import loop_in
from shardwright.ir.extents import copied_parts, extent, staging
from shardwright.ir.graph import Block, Phase
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Program,
    StartExchange,
    StopAtNan,
    SumCopies,
    SumReplicas,
    SumTied,
    Update,
    has_gradients,
    message_types,
)
from shardwright.ir.strategy import DTYPES
from shardwright.ir.unroll import unroll

_FP32 = 4
_SLICES = "ZeRO-{} sums the gradients, and a rank keeps only the slice that it updates"


@dataclass(frozen=True)
class Collective:
    """Calls that are alike, as each rank of one stage makes them."""

    stage: int
    kind: str
    """`all_reduce`, `all_gather`, `reduce_scatter`, `send` or `receive`."""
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
    return [row for row in rows.values() if row.ranks > 1 and row.nbytes]


class _Lister:
    def __init__(self, program: Program, selection: Selection) -> None:
        self.program, self.graph, self.selection = program, program.graph, selection
        self.page = staging(program).page
        self.reasons = cache(lambda block: list(explain(block)))

    def of_stage(self, stage: int) -> Iterator[Collective]:
        counts: Counter[FlatInstruction] = Counter()
        for instruction in unroll(self.program, self.program.stages[stage]):
            counts.update(_without_micro_batch(instruction))
        for instruction, count in counts.items():
            for row in self._of_instruction(stage, instruction):
                if row.names or self.selection.module is None:
                    yield replace(row, count=row.count * count)

    def _of_instruction(self, stage: int, instruction: FlatInstruction) -> Iterator[Collective]:
        mesh, held = self.graph.mesh, self.program.stages[stage]
        match instruction:
            case Compute(phase, int(call)):
                yield from self._in_call(stage, phase, call)
            case BucketOp(action, str(name)) if self._is_selected(held.bucket(name)):
                yield from self._of_bucket(stage, action, held.bucket(name))
            case StartExchange():
                yield self._message(stage, instruction)
            case SumReplicas():
                why = "each ZeRO group has summed only its own gradients"
                for bucket in (bucket for bucket in held.buckets if bucket.zero):
                    owners = extent(self.graph, bucket).owners
                    row = Collective(
                        stage, "all_reduce", "dp", mesh.size("dp") // owners, 0, 1, why
                    )
                    yield from self._of_sums(replace(row, stride=owners), bucket)
            case SumTied(name, stages):
                why = "several stages use this weight, and each has a partial gradient"
                row = Collective(stage, "all_reduce", "pp", len(stages), 0, 1, why)
                peers = tuple(other for other in stages if other != stage)
                yield from self._of_sums(replace(row, peers=peers), held.bucket(name))
            case SumCopies(axis):
                yield from self._of_copies(stage, axis)
            case StopAtNan():
                why = "all ranks agree on the first result that is not finite"
                yield Collective(stage, "all_reduce", "all", mesh.world_size, 16, 1, why)
            case Update():
                why = "the loss and the gradient norm, for clipping"
                yield Collective(stage, "all_reduce", "all", mesh.world_size, 2 * _FP32, 1, why)

    def _in_call(self, stage: int, phase: Phase, index: int) -> Iterator[Collective]:
        call = self.graph.calls[index]
        block = self.graph.block_of(call)
        for reason in self.reasons(block):
            origin, axis = reason.origin, reason.op.args[1]
            module, ranks = paths.absolute(origin.module, call.module), self.graph.mesh.size(axis)
            if reason.phase == phase and self.selection.has(module):
                source = f"{origin.file}:{origin.line}" if origin.file else ""
                for nbytes, count in _sizes(block, reason, ranks):
                    row = Collective(stage, reason.op.kind, axis, ranks, nbytes, count, reason.text)
                    yield replace(row, names=(module or call.name,), phase=phase, source=source)

    def _of_bucket(self, stage: int, action: str, bucket: Bucket) -> Iterator[Collective]:
        size = extent(self.graph, bucket)
        ranks, dtype = size.owners, DTYPES[bucket.reduce]
        if action == "start_all_gather":
            when = "for each use" if bucket.transient_weights else "once in a step"
            dtype, why = size.dtype, f"ZeRO-{bucket.zero} gathers the weights' slices {when}"
        elif action == "start_reduce_scatter":
            why = _SLICES.format(bucket.zero)
        elif action == "start_all_reduce":
            ranks, why = self.graph.mesh.size("dp"), "each rank has the gradients of other samples"
        else:
            return
        kind, nbytes = action.removeprefix("start_"), size.whole * dtype.itemsize
        yield Collective(stage, kind, "dp", ranks, nbytes, 1, why, (bucket.name,))

    def _of_sums(self, row: Collective, bucket: Bucket) -> Iterator[Collective]:
        """A rank's slice of the summed gradients, which goes page by page if it is offloaded."""
        if has_gradients(self.graph, bucket) and self._is_selected(bucket):
            length = extent(self.graph, bucket).slice
            for size, count in _pieces(length, length if bucket.optimizer == "none" else self.page):
                yield replace(row, nbytes=size * _FP32, count=count, names=(bucket.name,))

    def _of_copies(self, stage: int, axis: str) -> Iterator[Collective]:
        """One message holds what a rank's ZeRO slices have of these gradients."""
        graph, names = self.graph, []
        elements = [0] * graph.mesh.size("dp")
        for bucket in self.program.stages[stage].buckets:
            size = extent(graph, bucket)
            for name, part in copied_parts(graph, bucket, axis).items():
                names.append(name)
                for rank in range(len(elements)):
                    elements[rank] += size.owned(part, rank)
        if any(map(self.selection.has, names)):
            why = "every rank has a copy of these weights, and a partial gradient"
            ranks, nbytes = graph.mesh.size(axis), max(elements) * _FP32
            row = Collective(stage, "all_reduce", axis, ranks, nbytes, 1, why, tuple(names))
            yield replace(row, is_uneven=len(set(elements)) > 1)

    def _message(self, stage: int, exchange: StartExchange) -> Collective:
        graph, (message,) = self.graph, exchange.sends + exchange.receives
        nbytes = sum(type.nbytes for type in message_types(graph, message.phase, message.cut))
        what = "activations" if message.phase == "forward" else "gradients"
        why = f"{what} cross the cut before {graph.calls[graph.calls_in(message.cut + 1)[0]].name}"
        kind, peers = "send" if exchange.sends else "receive", (exchange.peer,)
        return Collective(stage, kind, "pp", 2, nbytes, 1, why, phase=message.phase, peers=peers)

    def _is_selected(self, bucket: Bucket) -> bool:
        return self.selection.module is None or any(map(self.selection.has, bucket.parameters))


def _without_micro_batch(instruction: FlatInstruction) -> list[FlatInstruction]:
    """So that equal work compares equal. An exchange becomes one for each of its messages."""
    if isinstance(instruction, Compute):
        return [Compute(instruction.phase, instruction.call)]
    if isinstance(instruction, StartExchange):
        empty = StartExchange(instruction.peer)
        return [
            *(replace(empty, sends=(replace(m, micro_batch=0),)) for m in instruction.sends),
            *(replace(empty, receives=(replace(m, micro_batch=0),)) for m in instruction.receives),
        ]
    return [instruction]


def _sizes(block: Block, reason: Reason, ranks: int) -> list[tuple[int, int]]:
    """The bytes of an operator's calls in one run of its phase, each with how many have them."""
    op, loop = reason.op, loop_in(block.phases[reason.phase])
    shard = op.args[0] if op.kind == "all_gather" else op.result
    nbytes = shard.type.nbytes * (1 if op.kind == "all_reduce" else ranks)
    if loop is None or op not in loop.ops:
        return [(nbytes, 1)]
    return [(nbytes * size // loop.size, count) for size, count in _pieces(loop.length, loop.size)]


def _pieces(length: int, size: int) -> list[tuple[int, int]]:
    """A length cut into pieces of `size` and a shorter one, as (size, how many)."""
    full, rest = divmod(length, max(size, 1))
    return [(piece, count) for piece, count in ((size, full), (rest, 1)) if piece and count]
