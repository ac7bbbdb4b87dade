"""The Program: what each pipeline stage does in one training step.

All ranks of a stage share its instructions. Loops over layers stay rolled, so that neither the
passes nor the emitted code grow with depth; `unroll` gives the flat list that analyses read.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardwright.ir.graph import Graph, Phase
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

    The instruction is skipped where the offset leaves the chunk or the bucket has nothing to move.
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


Instruction = Run | BucketOp | StartExchange | WaitExchange | SumCopies | SumTied | Update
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


def target(graph: Graph, stage: Stage, instruction: BucketOp, call: int) -> Bucket | None:
    """The bucket that an instruction means while its sweep is at `call`; None if it is skipped."""
    name = instruction.bucket
    if isinstance(name, int):
        owner = call + name
        if not 0 <= owner < len(graph.calls) or graph.calls[owner].chunk != graph.calls[call].chunk:
            return None
        name = graph.calls[owner].name
    bucket = next(bucket for bucket in stage.buckets if bucket.name == name)
    return bucket if applies(graph, instruction.action, bucket) else None


def unroll(program: Program, stage: Stage) -> Iterator[FlatInstruction]:
    """A stage's step as it runs: no routines, sweeps, offsets or conditions."""
    bodies = {(r.phase, r.chunk): list(_unroll(program.graph, stage, r)) for r in stage.routines}
    only = {"first": 0, "last": program.micro_batches - 1}
    for instruction in stage.step:
        if not isinstance(instruction, Run):
            yield instruction
            continue
        for inner in bodies[instruction.phase, instruction.chunk]:
            if isinstance(inner, Compute):
                yield Compute(inner.phase, inner.call, instruction.micro_batch)
            elif inner.when == "always":
                yield inner
            elif only[inner.when] == instruction.micro_batch:
                yield replace(inner, when="always")


def _unroll(graph: Graph, stage: Stage, routine: Routine) -> Iterator[Compute | BucketOp]:
    for item in routine.body:
        if isinstance(item, BucketOp):
            yield item
            continue
        for call in item.calls:
            for instruction in item.body:
                if isinstance(instruction, Compute):
                    yield replace(instruction, call=call)
                elif bucket := target(graph, stage, instruction, call):
                    yield replace(instruction, bucket=bucket.name)
