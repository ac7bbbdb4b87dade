"""A place in one arena for each of a stage's transient buffers, in a CPU run.

Two buffers may share memory unless some instruction finds both alive.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from shardwright.ir.extents import extent
from shardwright.ir.program import WEIGHT_ACTIONS, Bucket, BucketOp, Program, Stage
from shardwright.ir.unroll import unroll

Buffer = tuple[Literal["weights", "grads"], str]
"""Which of a bucket's two, and the bucket's name."""

_CACHE_LINE = 64
_TAKES = frozenset({"start_load", "start_all_gather", "take_grads"})
_MOST_TO_LINGER = 24 * 2**20
"""Bytes. A reduce-scatter over gloo that ends at once frees its buffer a call sooner, but keeps
the ranks in lockstep. That is worth it only for a large buffer."""


@dataclass(frozen=True)
class Slots:
    nbytes: int
    offsets: dict[Buffer, int]
    lingering: tuple[str, ...] = ()
    """The buckets whose gradients are still being reduced while the next call runs."""


def plan_slots(program: Program, index: int) -> Slots:
    """For a stage's training step and its evaluation together."""
    stage = program.stages[index]
    if not any(bucket.transient_weights or bucket.transient_grads for bucket in stage.buckets):
        return Slots(0, {})
    beside: dict[Buffer, set[Buffer]] = defaultdict(set)
    lingering = tuple(bucket.name for bucket in stage.buckets if _lingers(program, bucket))
    for each in filter(None, (program, program.evaluation)):
        _note_neighbours(stage, unroll(each, each.stages[index]), frozenset(lingering), beside)

    sizes = {buffer: _nbytes(program, stage.bucket(buffer[1]), buffer[0]) for buffer in beside}
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        start = 0
        for other in sorted(beside[buffer] & offsets.keys(), key=offsets.__getitem__):
            if offsets[other] < start + sizes[buffer]:
                start = max(start, offsets[other] + sizes[other])
        offsets[buffer] = start
    nbytes = max((offsets[each] + sizes[each] for each in offsets), default=0)
    return Slots(nbytes, offsets, lingering)


def _lingers(program: Program, bucket: Bucket) -> bool:
    return bucket.reduces_into_sums and _nbytes(program, bucket, "grads") <= _MOST_TO_LINGER


def _note_neighbours(
    stage: Stage,
    instructions: Iterable[object],
    lingering: frozenset[str],
    beside: dict[Buffer, set[Buffer]],
) -> None:
    live: set[Buffer] = set()
    for move in (item for item in instructions if isinstance(item, BucketOp)):
        bucket, is_weights = stage.bucket(str(move.bucket)), move.action in WEIGHT_ACTIONS
        if not (bucket.transient_weights if is_weights else bucket.transient_grads):
            continue
        buffer: Buffer = "weights" if is_weights else "grads", bucket.name
        reduced = "wait_reduce_scatter" if bucket.name in lingering else "start_reduce_scatter"
        last_of_grads = reduced if bucket.optimizer == "none" else "wait_unload"
        if move.action in _TAKES and buffer not in live:
            beside[buffer] |= live
            for other in live:
                beside[other].add(buffer)
            live.add(buffer)
        elif move.action in ("release_weights", last_of_grads):
            live.remove(buffer)


def _nbytes(program: Program, bucket: Bucket, kind: str) -> int:
    size = extent(program.graph, bucket)
    dtype = size.dtype if kind == "weights" else torch.float32
    return -(-size.whole * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
