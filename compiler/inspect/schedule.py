"""A step's runs on a timeline of relative work, which needs no description of a cluster."""

from collections import Counter

from shardwright.backends.pictures import Span, Timeline
from shardwright.compiler.inspect.names import abbreviate
from shardwright.compiler.inspect.reasons import gradients_in
from shardwright.ir.graph import Block, Phase, Region
from shardwright.ir.program import Program, Run
from shardwright.passes.costs import work
from shardwright.passes.schedule.timeline import dependency, start_times_by

_SLOWEST_FORWARD = 1e-3
"""In seconds, since a viewer knows no other unit."""
_BASIS = "relative work, not time: the slowest forward is drawn as 1 ms, and transfers are free"


def relative_timeline(program: Program) -> Timeline:
    graph = program.graph
    order = [[item for item in stage.step if isinstance(item, Run)] for stage in program.stages]
    by_block = {name: _work_by_phase(block) for name, block in graph.blocks.items()}
    by_chunk: list[Counter[Phase]] = [Counter() for _ in range(graph.chunks)]
    for call in graph.calls:
        by_chunk[call.chunk].update(by_block[call.block])
    calls = [
        abbreviate([graph.calls[index].name for index in graph.calls_in(chunk)])
        for chunk in range(graph.chunks)
    ]

    def duration(run: Run) -> int:
        return max(by_chunk[run.chunk][run.phase], 1)

    starts = start_times_by(order, duration)
    scale = _SLOWEST_FORWARD / max(duration(run) for run in starts if run.phase == "forward")
    spans = (
        Span(
            stage=stage,
            run=run,
            start=starts[run] * scale,
            end=(starts[run] + duration(run)) * scale,
            calls=calls[run.chunk],
            after=dependency(run, graph.chunks),
        )
        for stage, runs in enumerate(order)
        for run in runs
    )
    return Timeline(tuple(spans), _BASIS)


def _work_by_phase(block: Block) -> dict[Phase, int]:
    """The gradients of inputs and of weights each cost a forward. What is recomputed adds."""
    forward, gradients = work(block.forward), gradients_in(block)
    found: dict[Phase, int] = {"forward": forward}
    for phase, region in block.phases.items():
        if phase != "forward" and region.ops:
            repeated = tuple(op for op in region.ops if gradients.isdisjoint(op.operands))
            forwards = 1 if "weight_grad" in block.phases else 2
            found[phase] = forwards * forward + work(Region(ops=repeated))
    return found
