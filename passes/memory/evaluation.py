"""What a stage holds while it evaluates, between two steps."""

from collections.abc import Iterator
from dataclasses import astuple

from shardwright.ir.program import Compute, FlatInstruction, Program
from shardwright.ir.strategy import DeviceKind
from shardwright.passes.memory.resting import batch_bytes
from shardwright.passes.memory.usage import Usage
from shardwright.passes.memory.walk import Walk


class HeldOut(Compute):
    """A forward of the evaluation, as opposed to one of training."""


def evaluation_timeline(
    program: Program, index: int, resting: Usage, page: int, device: DeviceKind
) -> Iterator[tuple[FlatInstruction, Usage]]:
    """All that training keeps stays, its batch included. Empty without an evaluation."""
    if evaluation := program.evaluation:
        resting = resting._replace(activations=resting.activations + batch_bytes(program))
        for at, usage in Walk(evaluation, evaluation.stages[index], resting, page, device):
            yield HeldOut(*astuple(at)) if isinstance(at, Compute) else at, usage
