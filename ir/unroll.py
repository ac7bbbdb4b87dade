"""What the rolled instructions of a Program stand for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from shardwright.ir.graph import Block, Call, Graph, Phase, Region
from shardwright.ir.joined import keys_of
from shardwright.ir.operators import ACCUMULATES
from shardwright.ir.program import (
    WEIGHT_ACTIONS,
    Action,
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Move,
    Program,
    Run,
    SavedOp,
    Stage,
    Sweep,
)


def touched(graph: Graph, call: Call, action: Action, phase: Phase | None) -> set[str]:
    """The parameters whose weights or gradients, as `action` needs, a call uses in a phase."""
    keys = _keys(graph.block_of(call), action in WEIGHT_ACTIONS, phase)
    names = (call.weights[key] for key in keys)
    return {name for name in names if graph.parameters[name].role != "buffer"}


@lru_cache(maxsize=1024)
def _keys(block: Block, reads: bool, phase: Phase | None) -> frozenset[str]:
    kinds = {"weight"} if reads else ACCUMULATES
    ops = block.ops() if phase is None else block.phases.get(phase, Region()).ops
    return frozenset(key for op in ops if op.kind in kinds for key in keys_of(op))


@lru_cache(maxsize=1024)
def saves(block: Block) -> bool:
    """Whether a block's forward keeps anything for its backward."""
    return bool(block.saved("forward"))


def place_of(move: Move) -> str | int:
    return move.bucket if isinstance(move, BucketOp) else move.call


def aimed(move: Move, place: str | int) -> Move:
    """The same action on another bucket or call."""
    return replace(move, bucket=place) if isinstance(move, BucketOp) else replace(move, call=place)


def resolve(graph: Graph, stage: Stage, phase: Phase | None, move: Move, call: int) -> list[Move]:
    """What an instruction means, by name, while its sweep is at `call`. Empty if it is skipped.

    `phase` is that of the routine, and None for a sweep in the step itself.
    """
    offset = place_of(move)
    if isinstance(offset, str):
        return [move]
    index = call + offset
    if not 0 <= index < len(graph.calls) or graph.calls[index].chunk != graph.calls[call].chunk:
        return []
    owner = graph.calls[index]
    if isinstance(move, SavedOp):
        applies = index < len(graph.calls) - 1 and saves(graph.block_of(owner))
        return [aimed(move, owner.name)] if applies else []
    used = touched(graph, owner, move.action, phase)
    return [
        replace(move, bucket=bucket.name, zero=())
        for bucket in stage.buckets_of(owner.name)
        if not used.isdisjoint(bucket.parameters) and (not move.zero or bucket.zero in move.zero)
        if not move.action.endswith("all_reduce") or _has_peers(graph, bucket)
    ]


def _has_peers(graph: Graph, bucket: Bucket) -> bool:
    """Where ep is all of dp, no other rank has the same experts."""
    return not bucket.experts or bucket.holders(graph.mesh) > 1


def target(
    graph: Graph, stage: Stage, phase: Phase | None, instruction: BucketOp, call: int
) -> Bucket | None:
    """The first bucket that `resolve` finds; None if the instruction is skipped."""
    moves = resolve(graph, stage, phase, instruction, call)
    return stage.bucket(str(place_of(moves[0]))) if moves else None


def unroll(program: Program, stage: Stage) -> Iterator[FlatInstruction]:
    """A stage's step as it runs: no routines, sweeps, offsets or conditions."""
    graph = program.graph
    bodies = {
        (r.phase, r.chunk): list(_unroll(graph, stage, r.phase, r.body)) for r in stage.routines
    }
    only = {"first": 0, "last": program.micro_batches - 1}
    for instruction in stage.step:
        if isinstance(instruction, Sweep):
            yield from _unroll(graph, stage, None, [instruction])
        elif isinstance(instruction, Run):
            for inner in bodies[instruction.phase, instruction.chunk]:
                if isinstance(inner, Compute):
                    yield _compute(inner.phase, inner.call, instruction.micro_batch)
                elif isinstance(inner, SavedOp):
                    yield replace(inner, micro_batch=instruction.micro_batch)
                elif inner.when == "always":
                    yield inner
                elif only[inner.when] == instruction.micro_batch:
                    yield replace(inner, when="always")
        else:
            yield instruction


_compute = lru_cache(maxsize=2**16)(Compute)
"""Every pass's verifier, and the memory plan, unroll the same ones."""


def _unroll(
    graph: Graph, stage: Stage, phase: Phase | None, body: Iterable[Sweep | Move]
) -> Iterator[Compute | Move]:
    for item in body:
        if not isinstance(item, Sweep):
            yield item
            continue
        for call in item.calls:
            for instruction in item.body:
                if isinstance(instruction, Compute):
                    yield replace(instruction, call=call)
                else:
                    yield from resolve(graph, stage, phase, instruction, call)
