"""Offload: what a forward saves leaves the device until its backward needs it.

Every transfer is awaited where it starts. The overlap pass moves the two apart.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from shardwright.ir.graph import Graph
from shardwright.ir.program import Move, Program, Routine, Run, SavedOp, Stage, Sweep
from shardwright.ir.strategy import Tier
from shardwright.ir.unroll import saves
from shardwright.passes.base import Pass


@dataclass(frozen=True)
class OffloadActivations(Pass[Program, Program]):
    name = "offload"
    requires = frozenset({"schedule"})
    precedes = frozenset({"overlap"})
    tier: Tier = "cpu"

    def apply(self, program: Program) -> Program:
        graph, stages = program.graph, []
        for stage in program.stages:
            routines = (self._routine(graph, stage, routine) for routine in stage.routines)
            stages.append(replace(stage, routines=tuple(routines)))
        return replace(program, stages=tuple(stages))

    def _routine(self, graph: Graph, stage: Stage, routine: Routine) -> Routine:
        if routine.phase == "weight_grad":
            return routine
        before, after = self._bracket(routine, 0)
        body: list[Sweep | Move] = [
            replace(item, body=(*before, *item.body, *after)) if isinstance(item, Sweep) else item
            for item in routine.body
        ]
        loss = graph.calls[-1]
        if (
            routine.chunk == loss.chunk
            and saves(graph.block_of(loss))
            and _waits(stage, loss.chunk)
        ):
            before, after = self._bracket(routine, loss.name)
            body = [*before, *body, *after]
        return replace(routine, body=tuple(body))

    def _bracket(self, routine: Routine, call: str | int) -> tuple[list[SavedOp], list[SavedOp]]:
        tier = self.tier
        if routine.phase == "forward":
            return [], [SavedOp("start_offload", call, tier), SavedOp("wait_offload", call, tier)]
        return [SavedOp("start_reload", call, tier), SavedOp("wait_reload", call, tier)], []


def _waits(stage: Stage, chunk: int) -> bool:
    """Whether a second forward of the chunk ever runs before the first one's backward."""
    runs = (item for item in stage.step if isinstance(item, Run) and item.chunk == chunk)
    return any(a.phase == b.phase == "forward" for a, b in pairwise(runs))
