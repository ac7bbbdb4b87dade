"""The sync instructions: those of a Program at which the host may wait for the device.

The runtime marks the same places with `sync(reason)`, and the GPU tests fail on any other wait.
"""

from collections.abc import Iterable, Iterator

from shardwright.ir.experts import stage_runs
from shardwright.ir.graph import Graph
from shardwright.ir.program import BucketOp, Routine, SavedOp, Stage, StopAtNan, Sum, Sweep, Update

_OFFLOAD_WAITS = frozenset({"wait_load", "wait_unload", "wait_offload", "wait_reload"})


def sync_reason(stage: Stage, instruction: object) -> str | None:
    """None for an instruction that only queues work."""
    if isinstance(instruction, BucketOp | SavedOp):
        return "offload" if instruction.action in _OFFLOAD_WAITS else None
    if isinstance(instruction, StopAtNan):
        return "detect_nan"
    if isinstance(instruction, Sum | Update) and any(b.optimizer != "none" for b in stage.buckets):
        return "host optimizer"
    if isinstance(instruction, Update) and any(b.params != "none" for b in stage.buckets):
        return "offload"
    return None


def sync_reasons(stage: Stage, graph: Graph) -> list[str]:
    """Those of all the stage's instructions and those inside its blocks."""
    found = {sync_reason(stage, each) for each in _opened([*stage.routines, *stage.step])}
    if stage_runs(graph, stage.chunks, "sort_by_expert"):
        found.add("experts")
    return sorted(filter(None, found))


def _opened(body: Iterable[object]) -> Iterator[object]:
    for item in body:
        yield from _opened(item.body) if isinstance(item, Routine | Sweep) else [item]
