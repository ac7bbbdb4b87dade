"""A step on a timeline: in predicted seconds, or in relative work where speeds are unknown."""

from collections import Counter
from dataclasses import replace

from shardwright.backends.pictures import Span, Timeline
from shardwright.backends.runtime.modes import moment_kinds
from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.inspect.folder import ProgramFolder
from shardwright.compiler.inspect.names import abbreviate
from shardwright.compiler.inspect.reasons import gradients_in
from shardwright.compiler.prediction import predict_step
from shardwright.ir.graph import Block, Graph, Phase, Region
from shardwright.ir.program import Program, Run
from shardwright.ir.strategy import Strategy
from shardwright.passes.costs import work
from shardwright.passes.schedule.timeline import dependency, start_times_by
from shardwright.passes.timing import Prediction

_SLOWEST_FORWARD = 1e-3
"""In seconds, since a viewer knows no other unit."""
_RELATIVE = "relative work, not time: the slowest forward is drawn as 1 ms, and transfers are free"
_PREDICTED = "time predicted for the cluster that the program was compiled for, not measured"
_LANES = {"dp": "over dp", "in": "to the device", "out": "from the device"}


def timeline_of(folder: ProgramFolder) -> Timeline:
    folder.load_operators()
    program, manifest = folder.program, folder.manifest
    if folder.predicted is None or folder.predicted["step_seconds"] is None:
        return relative_timeline(program)
    with folder.reading(folder.out / "settings.json"):
        cluster = ClusterConfig(**folder.settings["cluster"])
        strategy = Strategy(
            mesh=program.graph.mesh,
            device=manifest["device"],
            devices_per_node=cluster.devices_per_node,
            moments=len(moment_kinds(folder.settings["optimizer"])),
        )
        prediction = predict_step(program, strategy, cluster)
        if prediction.unknown:
            raise ValueError(f"it lacks cluster.{prediction.unknown[0]}")
    return predicted_timeline(program, prediction)


def predicted_timeline(program: Program, prediction: Prediction) -> Timeline:
    spans = [
        Span(stage=stage, instruction=item, start=start, end=end, lane=lane)
        for stage, time in enumerate(prediction.stages)
        for lane, items in [
            ("", time.timeline),
            *((_LANES.get(name, f"with {name}"), items) for name, items in time.transfers.items()),
        ]
        for item, start, end in items
        if end > start or isinstance(item, Run)
    ]
    return Timeline(_with_context(program.graph, spans), _PREDICTED)


def relative_timeline(program: Program) -> Timeline:
    graph = program.graph
    order = [[item for item in stage.step if isinstance(item, Run)] for stage in program.stages]
    by_block = {name: _work_by_phase(block) for name, block in graph.blocks.items()}
    by_chunk: list[Counter[Phase]] = [Counter() for _ in range(graph.chunks)]
    for call in graph.calls:
        by_chunk[call.chunk].update(by_block[call.block])

    def duration(run: Run) -> int:
        return max(by_chunk[run.chunk][run.phase], 1)

    starts = start_times_by(order, duration)
    scale = _SLOWEST_FORWARD / max(duration(run) for run in starts if run.phase == "forward")
    spans = [
        Span(stage=stage, instruction=run, start=start * scale, end=(start + duration(run)) * scale)
        for stage, runs in enumerate(order)
        for run in runs
        for start in [starts[run]]
    ]
    return Timeline(_with_context(graph, spans), _RELATIVE)


def _with_context(graph: Graph, spans: list[Span]) -> tuple[Span, ...]:
    calls = [
        abbreviate([graph.calls[index].name for index in graph.calls_in(chunk)])
        for chunk in range(graph.chunks)
    ]
    return tuple(
        replace(span, calls=calls[run.chunk], after=dependency(run, graph.chunks))
        if isinstance(run := span.instruction, Run)
        else span
        for span in spans
    )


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
