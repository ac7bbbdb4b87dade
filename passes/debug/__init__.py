"""Probes: operators that read a value for the user, and the instructions that collect them."""

from dataclasses import dataclass, replace

from shardwright.ir.program import Instruction, Program, StopAtNan, WatchGradients
from shardwright.passes.base import Pass
from shardwright.passes.debug.nans import DetectNan
from shardwright.passes.debug.watch import Watch

__all__ = ["CollectProbes", "DetectNan", "Watch"]


@dataclass(frozen=True)
class CollectProbes(Pass[Program, Program]):
    """Just before the update, gradients have all their sums and the weights are still intact."""

    name = "collect-probes"
    requires = frozenset({"overlap"})
    watched: tuple[str, ...] = ()
    detect_nan: bool = False

    def apply(self, program: Program) -> Program:
        added: list[Instruction] = [StopAtNan()] if self.detect_nan else []
        added += [WatchGradients(self.watched)] if self.watched else []
        stages = (replace(s, step=(*s.step[:-1], *added, s.step[-1])) for s in program.stages)
        return replace(program, stages=tuple(stages))
