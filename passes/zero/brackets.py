"""What must happen to a bucket before and after it is used, and where that goes in a stage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardwright.ir.graph import Graph
from shardwright.ir.program import (
    WEIGHT_ACTIONS,
    Action,
    Bucket,
    BucketOp,
    Routine,
    Stage,
    Sweep,
    applies,
)
from shardwright.ir.unroll import touched


@dataclass(frozen=True)
class Bracket:
    before: tuple[Action, ...] = ()
    after: tuple[Action, ...] = ()
    each_micro_batch: bool = False
    """Otherwise once in a step: before the first use and after the last."""

    @property
    def action(self) -> Action:
        """Stands for all of them: they concern either weights or gradients."""
        return (*self.before, *self.after)[0]


_LOAD: tuple[Action, ...] = ("start_load", "wait_load")
_GATHER: tuple[Action, ...] = ("start_all_gather", "wait_all_gather")
_ALL_REDUCE: tuple[Action, ...] = ("start_all_reduce", "wait_all_reduce")
_SCATTER: tuple[Action, ...] = ("start_reduce_scatter", "wait_reduce_scatter")
_UNLOAD: tuple[Action, ...] = ("start_unload", "wait_unload")


def _brackets(bucket: Bucket, dp: int) -> Iterator[Bracket]:
    fetch = _LOAD * (bucket.params != "none") + _GATHER * (bucket.zero > 0)
    if bucket.transient_weights:
        yield Bracket(fetch, ("release_weights",), each_micro_batch=True)
    elif fetch:
        yield Bracket(before=fetch)

    reduce = _SCATTER if bucket.zero else _ALL_REDUCE * (dp > 1)
    if bucket.transient_grads:
        unload = _UNLOAD * (bucket.optimizer != "none")
        yield Bracket(("take_grads",), reduce + unload, each_micro_batch=True)
    elif reduce:
        yield Bracket(after=reduce)


def insert_brackets(graph: Graph, stage: Stage, shared: Sequence[Bucket]) -> Stage:
    owned = [b for b in stage.buckets if b not in shared and applies(graph, "start_load", b)]
    kinds = {(bucket.zero, bucket.experts): bucket for bucket in owned}.values()
    stages_with: dict[Bracket, set[int]] = defaultdict(set)
    for bucket in owned:
        # A stage's buckets share their instructions. One that no other rank holds skips the sum.
        dp = max(other.holders(graph.mesh) for other in kinds if other.zero == bucket.zero)
        for bracket in _brackets(bucket, dp):
            if applies(graph, bracket.action, bucket):
                stages_with[bracket].add(bucket.zero)
    every_stage = {bucket.zero for bucket in owned}

    routines = stage.routines
    for bracket in sorted(stages_with, key=lambda each: each.action not in WEIGHT_ACTIONS):
        zero = () if stages_with[bracket] == every_stage else tuple(sorted(stages_with[bracket]))
        routines = tuple(_bracket_calls(graph, routine, bracket, zero) for routine in routines)
    stage = replace(stage, routines=routines)
    for bucket in shared:
        for bracket in _brackets(bucket, bucket.holders(graph.mesh)):
            stage = _bracket_shared(graph, stage, bracket, bucket)
    return stage


def _bracket_calls(
    graph: Graph, routine: Routine, bracket: Bracket, zero: tuple[int, ...]
) -> Routine:
    """Put a bracket around every call of a routine, for the buckets that the call owns."""
    once = not bracket.each_micro_batch
    is_too_late = once and bracket.before and routine.phase != "forward"
    if is_too_late or not _sweeps_using(graph, routine, bracket):
        return routine
    before = [BucketOp(action, 0, "first" if once else "always", zero) for action in bracket.before]
    after = [BucketOp(action, 0, "last" if once else "always", zero) for action in bracket.after]
    body = tuple(
        replace(item, body=(*before, *item.body, *after)) if isinstance(item, Sweep) else item
        for item in routine.body
    )
    return replace(routine, body=body)


def _bracket_shared(graph: Graph, stage: Stage, bracket: Bracket, bucket: Bucket) -> Stage:
    before = [BucketOp(action, bucket.name) for action in bracket.before]
    after = [BucketOp(action, bucket.name) for action in bracket.after]
    uses = [_sweeps_using(graph, routine, bracket, bucket) for routine in stage.routines]
    if not any(uses):
        return stage
    if not bracket.each_micro_batch:  # Several routines may use it; only the step knows the ends.
        return replace(stage, step=(*before, *stage.step[:-1], *after, stage.step[-1]))

    def around(routine: Routine, used: list[int]) -> Routine:
        body, start, stop = routine.body, used[0], used[-1] + 1
        return replace(
            routine, body=(*body[:start], *before, *body[start:stop], *after, *body[stop:])
        )

    pairs = zip(stage.routines, uses, strict=True)
    return replace(stage, routines=tuple(around(r, used) if used else r for r, used in pairs))


def _sweeps_using(
    graph: Graph, routine: Routine, bracket: Bracket, bucket: Bucket | None = None
) -> list[int]:
    """The places in a routine that need a bracket: for this bucket, or for any."""
    return [
        place
        for place, item in enumerate(routine.body)
        if isinstance(item, Sweep)
        and any(
            bucket is None or name in bucket.parameters
            for call in item.calls
            for name in touched(graph, graph.calls[call], bracket.action, routine.phase)
        )
    ]
