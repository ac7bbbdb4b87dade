"""Overlap: start transfers early and wait for them late, so that they run under compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from shardwright.ir.graph import Graph, Phase
from shardwright.ir.program import (
    BucketOp,
    Compute,
    Instruction,
    Program,
    Routine,
    Run,
    Stage,
    StartExchange,
    Sweep,
    WaitExchange,
    target,
)
from shardwright.passes.base import Pass

_GATHER_START = frozenset({"start_all_gather"})
_REDUCE_STARTS = frozenset({"start_all_reduce", "start_reduce_scatter"})
_REDUCE_WAITS = frozenset({"wait_all_reduce", "wait_reduce_scatter"})


@dataclass(frozen=True)
class Overlap(Pass[Program, Program]):
    """Where a collective holds a temporary buffer it moves by one call, so that at most two such
    buffers are alive. Where it holds none, it moves to the start or the end of the step."""

    name = "overlap"
    requires = frozenset({"zero"})

    def apply(self, program: Program) -> Program:
        stages = tuple(_overlap(program.graph, stage) for stage in program.stages)
        return replace(program, stages=stages)


def _does(instruction: object, actions: frozenset[str]) -> TypeGuard[BucketOp]:
    return isinstance(instruction, BucketOp) and instruction.action in actions


@dataclass(frozen=True)
class _Shifted:
    """A routine, and the instructions that have left it for the step."""

    routine: Routine
    before_run: list[BucketOp]
    after_run: list[BucketOp]
    opening: list[Sweep]
    closing: list[Sweep]


def _overlap(graph: Graph, stage: Stage) -> Stage:
    shifted = {(r.phase, r.chunk): _shift(graph, stage, r) for r in stage.routines}
    end = 1 + max(i for i, item in enumerate(stage.step) if isinstance(item, Run | WaitExchange))
    work, rest = stage.step[:end], stage.step[end:]

    # A shared bucket's gather goes first, and its reduction before any of the waits.
    opening: list[Instruction] = [item for item in work if _does(item, _GATHER_START)]
    opening += [sweep for moved in shifted.values() for sweep in moved.opening]
    closing: list[Instruction] = [item for item in rest if _does(item, _REDUCE_STARTS)]
    closing += [sweep for moved in shifted.values() for sweep in moved.closing]
    body, unawaited = _place([item for item in work if not _does(item, _GATHER_START)], shifted)
    rest = tuple(item for item in rest if not _does(item, _REDUCE_STARTS))
    routines = tuple(moved.routine for moved in shifted.values())
    return replace(stage, routines=routines, step=(*opening, *body, *closing, *unawaited, *rest))


def _place(
    work: Sequence[Instruction], shifted: dict[tuple[Phase, int], _Shifted]
) -> tuple[list[Instruction], list[WaitExchange]]:
    """Await an exchange only when a run needs what it brings, or the link is needed again."""
    placed: list[Instruction] = []
    in_flight: dict[int, StartExchange] = {}
    owed: list[BucketOp] = []
    for item in work:
        if isinstance(item, WaitExchange):
            continue
        if isinstance(item, StartExchange):
            placed += [WaitExchange(item.peer)] if item.peer in in_flight else []
            in_flight[item.peer] = item
        elif isinstance(item, Run):
            moved = shifted[item.phase, item.chunk]
            receiving = [peer for peer, exchange in in_flight.items() if exchange.receives]
            placed += [*moved.before_run, *owed, *map(WaitExchange, receiving)]
            in_flight = {peer: batch for peer, batch in in_flight.items() if peer not in receiving}
            owed = moved.after_run
        placed.append(item)
    return [*placed, *owed], [WaitExchange(peer) for peer in in_flight]


def _shift(graph: Graph, stage: Stage, routine: Routine) -> _Shifted:
    sweeps = [item for item in routine.body if isinstance(item, Sweep)]
    first, last = sweeps[0].calls[0], sweeps[-1].calls[-1]
    step = sweeps[0].calls.step
    moved = _Shifted(routine, [], [], [], [])

    # The zero pass gives all sweeps of a routine the same body.
    for instruction in sweeps[0].body:
        if not _does(instruction, _GATHER_START | _REDUCE_WAITS):
            continue
        is_gather = instruction.action in _GATHER_START
        edge = first if is_gather else last
        if instruction.when != "always":
            whole = Sweep(range(first, last + step, step), (replace(instruction, when="always"),))
            (moved.opening if is_gather else moved.closing).append(whole)
        elif bucket := target(graph, stage, routine.phase, instruction, edge):
            named = replace(instruction, bucket=bucket.name)
            (moved.before_run if is_gather else moved.after_run).append(named)

    body: list[Sweep | BucketOp] = []
    for item in routine.body:
        if isinstance(item, Sweep):
            body.append(replace(item, body=tuple(_shift_by_a_call(item.body, step))))
        elif item.action in _REDUCE_WAITS:
            moved.after_run.append(item)
        elif item.action not in _GATHER_START:
            body.append(item)
        elif earlier := [place for place, other in enumerate(body) if isinstance(other, Sweep)]:
            body.insert(earlier[-1], item)
        else:
            moved.before_run.append(item)
    return replace(moved, routine=replace(routine, body=tuple(body)))


def _shift_by_a_call(body: Sequence[Compute | BucketOp], step: int) -> Iterator[Compute | BucketOp]:
    """Gather for the next call under this one's compute, and reduce the last one's under it."""
    each_time = [item for item in body if isinstance(item, BucketOp) and item.when == "always"]
    for item in body:
        if isinstance(item, Compute):
            yield from (replace(op, bucket=step) for op in each_time if op.action in _GATHER_START)
            yield item
            yield from (replace(op, bucket=-step) for op in each_time if op.action in _REDUCE_WAITS)
        elif item.action not in _GATHER_START | _REDUCE_WAITS:
            yield item
