"""Spreading one split through a block, in both directions, as far as the rules carry it."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field

from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.operators import LEAVES
from shardwright.ir.types import Placement, Shard, Tiling
from shardwright.passes.tensor.factors import Layout, Rule, Split
from shardwright.passes.tensor.user_rules import find_rule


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


Visit = tuple[Op, Value]
"""An operator to try, and the split value that leads to it."""
Permission = Callable[[Op, Split], bool]


class Propagator:
    def __init__(
        self,
        body: Region,
        constants: set[Value],
        demands: Mapping[Value, Demand],
        user_rules: Mapping[str, str],
        ranks: int,
    ) -> None:
        self.body, self.constants, self.demands = body, constants, demands
        self.user_rules, self.ranks = user_rules, ranks
        self.producers, self.users = body.producers(), body.users()
        self.rules = {
            op: rule
            for op in body.ops
            if not constants.issuperset(op.results) and (rule := find_rule(op, user_rules))
        }
        self.chosen: dict[Op, Split] = {}
        self.tables: Mapping[Value, Placement | None] = {}
        """The inputs and outputs that pass between calls as they are split; see `tables.py`."""

    def tensors(self, op: Op) -> Iterator[tuple[Value, Layout]]:
        rule = self.rules[op]
        return zip((*op.operands, *op.results), (*rule.operands, *rule.results), strict=True)

    def spread(self, seed: Op, split: Split, avoided: Container[Op] = ()) -> Reach | None:
        """Where a split of `seed` leads, without choosing it. None if `seed` cannot take it."""
        if not self.may_take(seed, split):
            return None
        reach = Reach()
        start = self._take(seed, split, reach)
        return self._flood(reach, start, lambda op, s: op not in avoided and self._may_pass(op, s))

    def spread_from(self, shards: Mapping[Value, Shard], permitted: Permission) -> Reach:
        """Where it leads that these values are split, through the operators that are permitted."""
        pending = [
            (op, value) for value in shards for op in (*self._source(value), *self.users[value])
        ]
        return self._flood(Reach(shards=dict(shards)), pending, permitted)

    def _flood(self, reach: Reach, start: list[Visit], permitted: Permission) -> Reach:
        pending = deque(start)
        # A split or cat waits until the other pieces have had their chance to be reached.
        waiting: deque[Visit] = deque()
        while pending or waiting:
            last_chance = not pending
            op, value = (pending or waiting).popleft()
            if op in reach.splits:
                continue
            found = self._split_at(op, value, reach)
            pieces = self.rules[op].siblings(next(iter(found))) if found else ()
            if found and len(found) < len(pieces) and not last_chance:
                waiting.append((op, value))
                continue
            found = found and self._with_siblings(op, found, reach)
            if found and permitted(op, found):
                pending += self._take(op, found, reach)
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

    def _may_pass(self, op: Op, split: Split) -> bool:
        """Whether a split should go on through an operator, rather than stop and gather.

        What stays whole is all-reduced, forward or backward, and attention scores can be far
        larger than what they are made of. A weight's whole input is reduced once for all its users.
        """
        has_weight = any(value in self.demands for value in op.operands)
        elements = {True: 0, False: 0}
        for value, layout in self.tensors(op):
            is_split = self.rules[op].shard(layout, split) is not None
            is_free = value in self.constants or (
                has_weight and not is_split and value in op.operands
            )
            if not is_free and value not in self.demands:
                elements[is_split] += value.type.numel
        return elements[False] <= elements[True] and self.may_take(op, split)

    def may_take(self, op: Op, split: Split) -> bool:
        rule: Rule = self.rules[op]
        # Zeros keep padding out of our operators' sums, but nothing is known of a user's.
        if op.kind in self.user_rules and any(t.is_padded(self.ranks) for t in split.values()):
            sums = (not rule.shard(layout, split) for _, layout in self.tensors(op))
            if any(sums):
                return False
        return op not in self.chosen and all(
            self.demands[value].allows(rule.shard(layout, split))
            for value, layout in self.tensors(op)
            if value in self.demands
        )

    def _take(self, op: Op, split: Split, reach: Reach) -> list[Visit]:
        """Add an operator to `reach`, and return where the split goes on from it."""
        reach.splits[op] = split
        onward: list[Visit] = []
        for value, layout in self.tensors(op):
            shard = self.rules[op].shard(layout, split)
            if shard is None:
                reach.sums += value in op.results
            elif value in reach.shards:
                reach.boundaries += reach.shards[value] != shard
            elif value not in self.constants:  # Each rank has a constant whole, and slices it.
                reach.shards[value] = shard
                if value in self.tables:
                    reach.boundaries += self.tables[value] not in (None, shard)
                else:
                    reach.boundaries += (value in self.body.inputs) + (value in self.body.outputs)
                source = self._source(value)
                # Where a value is whole anyway, its other users gain nothing from a slice.
                if source or value in self.demands:
                    onward += [(other, value) for other in (*source, *self.users[value])]
        return onward

    def _source(self, value: Value) -> list[Op]:
        """The operator that computes a value, if there is one in the block."""
        producer = self.producers.get(value)
        return [producer] if producer and producer.kind not in LEAVES else []
