"""The Program: what each pipeline stage does in one training step.

All ranks of a stage share its instructions. Loops over layers stay rolled, so that neither the
passes nor the emitted code grow with depth; `unroll` gives the flat list that analyses read.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.ir.graph import Call, Graph, Phase, Region
from shardwright.ir.operators import ACCUMULATES
from shardwright.ir.types import TensorType

Action = Literal[
    "start_all_gather",
    "wait_all_gather",
    "release_weights",
    "take_grads",
    "start_all_reduce",
    "wait_all_reduce",
    "start_reduce_scatter",
    "wait_reduce_scatter",
]
WEIGHT_ACTIONS = frozenset({"start_all_gather", "wait_all_gather", "release_weights"})


@dataclass(frozen=True)
class Bucket:
    """Parameters that lie in one flat buffer and are gathered and reduced together.

    Every call owns one bucket, which has the call's name. Parameters that several calls use lie
    in buckets of their own, laid out alike on every stage that holds them.

    At ZeRO 0 a rank keeps whole weights and gradients. At 1 and 2 it keeps whole weights but
    updates only its slice, so they are gathered once in a step. From 2 whole gradients exist only
    from `take_grads` to `wait_reduce_scatter`; at 3 whole weights only from `start_all_gather` to
    `release_weights`.
    """

    name: str
    parameters: tuple[str, ...]
    zero: int = 0


@dataclass(frozen=True)
class Compute:
    """Run one phase of a call. In a routine, the sweep and the `Run` supply the other fields."""

    phase: Phase
    call: int | None = None
    micro_batch: int | None = None


@dataclass(frozen=True)
class BucketOp:
    """One step in the life of a bucket's weights or gradients, over the data-parallel axis."""

    action: Action
    bucket: str | int
    """A name or, in a sweep, an offset from the current call to the call that owns the bucket.

    An offset is skipped where it leaves the chunk or the owner has no use for the action.
    """
    when: Literal["always", "first", "last"] = "always"
    """The micro-batches for which a routine runs it."""


@dataclass(frozen=True)
class Sweep:
    """Run `body` for each of some consecutive calls, rising or falling."""

    calls: range
    body: tuple[Compute | BucketOp, ...]


@dataclass(frozen=True)
class Routine:
    """One phase of one chunk of the model, for any micro-batch."""

    phase: Phase
    chunk: int
    body: tuple[Sweep | BucketOp, ...]


@dataclass(frozen=True)
class Run:
    phase: Phase
    chunk: int
    micro_batch: int


@dataclass(frozen=True)
class Message:
    """The activations (forward) or gradients (backward) at the cut after chunk `cut`."""

    phase: Phase
    cut: int
    micro_batch: int


@dataclass(frozen=True)
class StartExchange:
    """Issue one batch of sends and receives, which the stage `peer` mirrors."""

    peer: int
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()


@dataclass(frozen=True)
class WaitExchange:
    """Wait for the one batch in flight with `peer`."""

    peer: int


@dataclass(frozen=True)
class SumCopies:
    """All-reduce over `axis` the gradients of the stage's parameters that are `COPY` on it."""

    axis: str


@dataclass(frozen=True)
class SumTied:
    """All-reduce a bucket's gradients over the stages that hold it."""

    bucket: str
    stages: tuple[int, ...]


@dataclass(frozen=True)
class Update:
    """All-reduce the loss and the gradient norm over all ranks, clip, and step the optimizer."""


Instruction = Run | Sweep | BucketOp | StartExchange | WaitExchange | SumCopies | SumTied | Update
FlatInstruction = Compute | BucketOp | StartExchange | WaitExchange | SumCopies | SumTied | Update


@dataclass(frozen=True)
class Stage:
    routines: tuple[Routine, ...]
    step: tuple[Instruction, ...]
    buckets: tuple[Bucket, ...] = ()
    """Those of the stage's calls in their order, then the others. Empty before the zero pass."""

    @property
    def chunks(self) -> list[int]:
        return sorted({routine.chunk for routine in self.routines})

    def bucket(self, name: str) -> Bucket:
        return next(bucket for bucket in self.buckets if bucket.name == name)


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    micro_batches: int
    stages: tuple[Stage, ...]


def message_types(graph: Graph, phase: Phase, cut: int) -> tuple[TensorType, ...]:
    """The tensors in a message. A cut that no gradient crosses has no backward message."""
    block = graph.block_of(graph.calls[graph.calls_in(cut)[-1]])
    values = block.forward.outputs if phase == "forward" else block.phases["backward"].inputs
    return tuple(value.type for value in values)


def has_gradients(graph: Graph, bucket: Bucket) -> bool:
    return any(graph.parameters[name].role == "trainable" for name in bucket.parameters)


def applies(graph: Graph, action: Action, bucket: Bucket) -> bool:
    """Whether `action` has anything to move in `bucket`."""
    if action in WEIGHT_ACTIONS:
        return any(graph.parameters[name].role != "buffer" for name in bucket.parameters)
    return has_gradients(graph, bucket)


def touched(graph: Graph, call: Call, action: Action, phase: Phase | None) -> set[str]:
    """The parameters whose weights or gradients, as `action` needs, a call uses in a phase."""
    kinds = {"weight"} if action in WEIGHT_ACTIONS else ACCUMULATES
    block = graph.block_of(call)
    ops = block.ops() if phase is None else block.phases.get(phase, Region()).ops
    names = (call.weights[op.args[0]] for op in ops if op.kind in kinds)
    return {name for name in names if graph.parameters[name].role != "buffer"}


def target(
    graph: Graph, stage: Stage, phase: Phase | None, instruction: BucketOp, call: int
) -> Bucket | None:
    """The bucket that an instruction means while its sweep is at `call`; None if it is skipped.

    `phase` is that of the routine, and None for a sweep in the step itself.
    """
    if isinstance(instruction.bucket, str):
        return stage.bucket(instruction.bucket)
    index = call + instruction.bucket
    if not 0 <= index < len(graph.calls) or graph.calls[index].chunk != graph.calls[call].chunk:
        return None
    owner = graph.calls[index]
    bucket = stage.bucket(owner.name)
    in_use = touched(graph, owner, instruction.action, phase).intersection(bucket.parameters)
    return bucket if in_use else None


def unroll(program: Program, stage: Stage) -> Iterator[FlatInstruction]:
    """A stage's step as it runs: no routines, sweeps, offsets or conditions."""
    graph = program.graph
    bodies = {
        (r.phase, r.chunk): list(_unroll(graph, stage, r.phase, r.body)) for r in stage.routines
    }
    only = {"first": 0, "last": program.micro_batches - 1}
    for instruction in stage.step:
        if isinstance(instruction, Sweep):
            yield from _unroll(graph, stage, None, [instruction])
        elif isinstance(instruction, Run):
            for inner in bodies[instruction.phase, instruction.chunk]:
                if isinstance(inner, Compute):
                    yield Compute(inner.phase, inner.call, instruction.micro_batch)
                elif inner.when == "always":
                    yield inner
                elif only[inner.when] == instruction.micro_batch:
                    yield replace(inner, when="always")
        else:
            yield instruction


def _unroll(
    graph: Graph, stage: Stage, phase: Phase | None, body: Iterable[Sweep | BucketOp]
) -> Iterator[Compute | BucketOp]:
    for item in body:
        if isinstance(item, BucketOp):
            yield item
            continue
        for call in item.calls:
            for instruction in item.body:
                if isinstance(instruction, Compute):
                    yield replace(instruction, call=call)
                elif bucket := target(graph, stage, phase, instruction, call):
                    yield replace(instruction, bucket=bucket.name)
