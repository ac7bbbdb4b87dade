"""Data parallelism: parameters go into flat buckets, and ZeRO's collectives around their uses.

Every collective is awaited where it starts. The overlap pass moves the two apart.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwright.ir.graph import CONSTANTS, Graph
from shardwright.ir.program import (
    Action,
    Bucket,
    BucketOp,
    Instruction,
    Program,
    Routine,
    Stage,
    SumCopies,
    SumTied,
    Sweep,
    touched,
)
from shardwright.ir.types import COPY
from shardwright.passes.base import Pass
from shardwright.passes.dataflow import shared_parameters
from shardwright.passes.variants import unique_name


@dataclass(frozen=True)
class Bracket:
    """What must happen to a bucket before and after it is used."""

    before: tuple[Action, ...] = ()
    after: tuple[Action, ...] = ()
    each_micro_batch: bool = False
    """Otherwise once in a step: before the first use and after the last."""


_GATHER: tuple[Action, ...] = ("start_all_gather", "wait_all_gather")
_SCATTER: tuple[Action, ...] = ("start_reduce_scatter", "wait_reduce_scatter")
_TRANSIENT_GRADS = Bracket(("take_grads",), _SCATTER, each_micro_batch=True)

BRACKETS: dict[int, tuple[Bracket, ...]] = {
    0: (Bracket(after=("start_all_reduce", "wait_all_reduce")),),
    1: (Bracket(before=_GATHER), Bracket(after=_SCATTER)),
    2: (Bracket(before=_GATHER), _TRANSIENT_GRADS),
    3: (Bracket(_GATHER, ("release_weights",), each_micro_batch=True), _TRANSIENT_GRADS),
}


@dataclass(frozen=True)
class Zero(Pass[Program, Program]):
    name = "zero"
    requires = frozenset({"schedule"})
    stage: int = 0

    def apply(self, program: Program) -> Program:
        graph = program.graph
        parallel = graph.mesh.size("dp") > 1
        zero = self.stage if parallel else 0
        shared = _shared_buckets(program, zero)
        stages = []
        for index, stage in enumerate(program.stages):
            mine = [bucket for bucket, holders in shared.items() if index in holders]
            stage = replace(stage, buckets=_buckets(graph, stage, mine, zero))
            for bracket in BRACKETS[zero] if parallel else ():
                stage = _insert(graph, stage, bracket, mine)
            *work, update = stage.step
            stages.append(replace(stage, step=(*work, *_sums(graph, stage, shared), update)))
        return replace(program, stages=tuple(stages))


def _shared_buckets(program: Program, zero: int) -> dict[Bucket, tuple[int, ...]]:
    """A bucket for the parameters that the same several calls use, and the stages that hold it."""
    graph = program.graph
    stage_of = {
        chunk: index for index, stage in enumerate(program.stages) for chunk in stage.chunks
    }
    shared = shared_parameters(graph)
    users: dict[str, list[int]] = defaultdict(list)
    for index, call in enumerate(graph.calls):
        for name in filter(shared.__contains__, call.weights.values()):
            users[name].append(index)
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, calls in users.items():
        groups[tuple(calls)].append(name)
    taken = [CONSTANTS, *(call.name for call in graph.calls)]
    return {
        Bucket(unique_name(names[0], taken), tuple(names), zero): tuple(
            sorted({stage_of[graph.calls[index].chunk] for index in indices})
        )
        for indices, names in groups.items()
    }


def _buckets(graph: Graph, stage: Stage, shared: list[Bucket], zero: int) -> tuple[Bucket, ...]:
    elsewhere = {name for bucket in shared for name in bucket.parameters}
    own = [
        Bucket(call.name, tuple(n for n in call.weights.values() if n not in elsewhere), zero)
        for call in graph.calls
        if call.chunk in stage.chunks
    ]
    buffers = tuple(op.args[0] for op in graph.constants.ops if op.kind == "weight")
    return *own, *shared, *([Bucket(CONSTANTS, buffers)] if buffers else [])


def _insert(graph: Graph, stage: Stage, bracket: Bracket, shared: list[Bucket]) -> Stage:
    routines = tuple(_bracket_calls(graph, routine, bracket) for routine in stage.routines)
    step = stage.step
    for bucket in shared:
        before, after = (
            [BucketOp(action, bucket.name) for action in actions]
            for actions in (bracket.before, bracket.after)
        )
        uses = [_sweeps_using(graph, routine, bracket, bucket) for routine in routines]
        if bracket.each_micro_batch:
            routines = tuple(
                replace(r, body=_around(r.body, used[0], used[-1], before, after)) if used else r
                for r, used in zip(routines, uses, strict=True)
            )
        elif any(uses):  # Several routines may use it, so only the step knows first and last.
            step = (*before, *step[:-1], *after, step[-1])
    return replace(stage, routines=routines, step=step)


def _around(
    body: tuple[Sweep | BucketOp, ...],
    first: int,
    last: int,
    before: list[BucketOp],
    after: list[BucketOp],
) -> tuple[Sweep | BucketOp, ...]:
    return *body[:first], *before, *body[first : last + 1], *after, *body[last + 1 :]


def _bracket_calls(graph: Graph, routine: Routine, bracket: Bracket) -> Routine:
    """Put a bracket around every call of a routine, for the bucket that the call owns."""
    once = not bracket.each_micro_batch
    if (once and bracket.before and routine.phase != "forward") or not _sweeps_using(
        graph, routine, bracket
    ):
        return routine
    before = [BucketOp(action, 0, "first" if once else "always") for action in bracket.before]
    after = [BucketOp(action, 0, "last" if once else "always") for action in bracket.after]
    body = tuple(
        replace(item, body=(*before, *item.body, *after)) if isinstance(item, Sweep) else item
        for item in routine.body
    )
    return replace(routine, body=body)


def _sweeps_using(
    graph: Graph, routine: Routine, bracket: Bracket, bucket: Bucket | None = None
) -> list[int]:
    """The places in a routine that need a bracket: for this bucket, or for any."""
    action = (*bracket.before, *bracket.after)[0]
    return [
        place
        for place, item in enumerate(routine.body)
        if isinstance(item, Sweep)
        and any(
            bucket is None or name in bucket.parameters
            for call in item.calls
            for name in touched(graph, graph.calls[call], action, routine.phase)
        )
    ]


def _sums(
    graph: Graph, stage: Stage, shared: dict[Bucket, tuple[int, ...]]
) -> Iterator[Instruction]:
    """The sums that gradients still owe to other axes once the data-parallel ones are done."""
    held = (graph.parameters[name] for bucket in stage.buckets for name in bucket.parameters)
    trained = {parameter.name: parameter for parameter in held if parameter.role == "trainable"}
    for axis, _ in graph.mesh.axes:
        if any(parameter.type.placement(axis) is COPY for parameter in trained.values()):
            yield SumCopies(axis)
    for bucket, holders in shared.items():
        if len(holders) > 1 and not trained.keys().isdisjoint(bucket.parameters):
            yield SumTied(bucket.name, holders)
