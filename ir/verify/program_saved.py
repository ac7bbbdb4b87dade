"""What a forward saves is on the device when its backward runs, and no transfer is left open."""

from shardwright.ir.graph import Graph
from shardwright.ir.program import Compute, SavedAction, SavedOp
from shardwright.ir.unroll import saves
from shardwright.ir.verify.program_flat import FlatStage, error_at

_ABSENT, _PRESENT = "not saved", "on the device"
_MOVES: dict[SavedAction, tuple[str, str]] = {
    "start_offload": (_PRESENT, "on their way from the device"),
    "wait_offload": ("on their way from the device", "offloaded"),
    "start_reload": ("offloaded", "on their way to the device"),
    "wait_reload": ("on their way to the device", _PRESENT),
}


def verify_saved(graph: Graph, stages: list[FlatStage]) -> None:
    """Every backward is known to run, so a transfer that nobody awaits is found there."""
    tier = None
    for stage in stages:
        moves = [move for move in stage.instructions if isinstance(move, SavedOp)]
        for move in moves:
            tier = tier or move.tier
            if move.tier == "none":
                raise error_at(stage.index, move, "activations cannot be offloaded to the device")
            if move.tier != tier:  # Emitted code names one tier for all of them.
                raise error_at(stage.index, move, f"other activations are offloaded to {tier}")
        if moves:
            _verify_stage(graph, stage)


def _verify_stage(graph: Graph, stage: FlatStage) -> None:
    states: dict[tuple[str | int, int | None], str] = {}
    for instruction in stage.instructions:
        match instruction:
            case SavedOp(action, name):
                before, after = _MOVES[action]
            case Compute("forward" | "backward" as phase, int(index)):
                if not saves(graph.block_of(graph.calls[index])):
                    continue
                name = graph.calls[index].name
                before, after = (_ABSENT, _PRESENT) if phase == "forward" else (_PRESENT, _ABSENT)
            case _:
                continue
        key = name, instruction.micro_batch
        if (state := states.get(key, _ABSENT)) != before:
            raise error_at(stage.index, instruction, f"the activations of `{name}` are {state}")
        states[key] = after
