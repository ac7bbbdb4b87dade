"""An action on all the buckets of a call is written as one statement."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from shardwright.ir.program import BucketOp, Stage
from shardwright.ir.unroll import aimed

T = TypeVar("T")


class Joint(BucketOp):
    """On the call's first bucket, which it names, and then on each of the others."""


def joined(stage: Stage, items: Sequence[T], *, at_least: int = 2) -> Iterator[T | Joint]:
    """The same instructions, with a `Joint` for each run that covers so many buckets of a call."""
    place = 0
    while place < len(items):
        item = items[place]
        if isinstance(item, BucketOp) and not stage.bucket(str(item.bucket)).beside:
            run = [aimed(item, bucket.name) for bucket in stage.buckets_of(str(item.bucket))]
            if len(run) >= at_least and list(items[place : place + len(run)]) == run:
                yield Joint(item.action, item.bucket, item.when)
                place += len(run)
                continue
        yield item
        place += 1
