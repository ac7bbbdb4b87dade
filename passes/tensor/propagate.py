"""Spreading one split through a block, in both directions, as far as the rules carry it."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.types import Placement, Shard, Tiling
from shardwright.passes.tensor.factors import Layout, Rule, Split
from shardwright.passes.tensor.rules import rule_for


@dataclass(frozen=True)
class Demand:
    """What is settled about a weight before its block is planned."""

    dims: frozenset[int] | None = None
    """The dimensions on which the user allows a split; None if they did not say."""
    placement: Placement | None = None
    """Its placement in an earlier call that shares it."""

    def allows(self, shard: Shard | None) -> bool:
        if self.placement is not None:
            return shard is None or shard == self.placement
        return shard is None or self.dims is None or shard.dim in self.dims


@dataclass
class Reach:
    """The operators that one split reaches."""

    splits: dict[Op, Split] = field(default_factory=dict)
    shards: dict[Value, Shard] = field(default_factory=dict)
    boundaries: int = 0
    """Places where it stops short, each of which costs an all-gather forward or backward."""
    sums: int = 0
    """Operators that leave a partial sum, each of which costs an all-reduce."""


class Propagator:
    def __init__(self, body: Region, constants: set[Value], demands: Mapping[Value, Demand]):
        self.body, self.constants, self.demands = body, constants, demands
        self.producers, self.users = body.producers(), body.users()
        self.rules = {
            op: rule
            for op in body.ops
            if not constants.issuperset(op.results) and (rule := rule_for(op))
        }
        self.chosen: dict[Op, Split] = {}

    def tensors(self, op: Op) -> Iterator[tuple[Value, Layout]]:
        rule = self.rules[op]
        return zip((*op.operands, *op.results), (*rule.operands, *rule.results), strict=True)

    def spread(self, seed: Op, split: Split) -> Reach | None:
        """Where a split of `seed` leads, without choosing it. None if `seed` cannot take it."""
        if not self._may_take(seed, split):
            return None
        reach = Reach()
        pending: deque[tuple[Op, Value]] = deque()
        # A split or cat waits until the other pieces have had their chance to be reached.
        waiting: deque[tuple[Op, Value]] = deque()
        self._take(seed, split, reach, pending)
        while pending or waiting:
            last_chance = not pending
            op, value = (pending or waiting).popleft()
            if op in reach.splits:
                continue
            found = self._split_at(op, value, reach)
            if (
                found
                and not last_chance
                and len(found) < len(self.rules[op].siblings(next(iter(found))))
            ):
                waiting.append((op, value))
                continue
            found = found and self._with_siblings(op, found, reach)
            if found and self._may_take(op, found):
                self._take(op, found, reach, pending)
            else:
                reach.boundaries += 1
        return reach

    def _split_at(self, op: Op, value: Value, reach: Reach) -> Split | None:
        if op not in self.rules:
            return None
        layout = next(layout for other, layout in self.tensors(op) if other is value)
        return self.rules[op].split(layout, reach.shards[value])

    def _with_siblings(self, op: Op, known: Split, reach: Reach) -> Split | None:
        """Complete a split's pieces with what has reached them, or else one plain segment each."""
        rule, split = self.rules[op], dict(known)
        first, tiling = next(iter(known.items()))
        for value, layout in self.tensors(op):
            if value in reach.shards:
                split = {**(rule.split(layout, reach.shards[value]) or {}), **split}
        complete = {}
        for factor in rule.siblings(first):
            width, rest = divmod(rule.sizes[factor], tiling.units)
            complete[factor] = split.get(factor, Tiling(tiling.units, (width,)))
            if rest or complete[factor].units != tiling.units:
                return None
        return complete

    def _may_take(self, op: Op, split: Split) -> bool:
        rule: Rule = self.rules[op]
        return op not in self.chosen and all(
            self.demands[value].allows(rule.shard(layout, split))
            for value, layout in self.tensors(op)
            if value in self.demands
        )

    def _take(self, op: Op, split: Split, reach: Reach, pending: deque[tuple[Op, Value]]) -> None:
        reach.splits[op] = split
        for value, layout in self.tensors(op):
            shard = self.rules[op].shard(layout, split)
            if shard is None:
                reach.sums += value in op.results
            elif value in reach.shards:
                reach.boundaries += reach.shards[value] != shard
            elif value not in self.constants:  # Each rank has a constant whole, and slices it.
                reach.shards[value] = shard
                reach.boundaries += (value in self.body.inputs) + (value in self.body.outputs)
                pending.extend((other, value) for other in self._neighbours(value))

    def _neighbours(self, value: Value) -> list[Op]:
        producer = self.producers.get(value)
        if producer is None or producer.kind == "batch":
            return []
        return self.users[value] if producer.kind == "weight" else [producer, *self.users[value]]
