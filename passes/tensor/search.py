"""Finding the splits of one block from the shape of its graph.

Megatron's pairing is not assumed. A split starts at a factor that an operator sums over, such as
a linear's input features, and spreads back to the weights that produce it. If it gets there with
nothing to gather on the way, the whole stretch costs one all-reduce in each direction.
"""

import math
from collections.abc import Callable, Container, Iterator

from shardwright.ir.graph import Op, Value
from shardwright.ir.types import Tiling
from shardwright.passes.dataflow import static_values, token_free_values
from shardwright.passes.tensor.branches import low_rank_branches
from shardwright.passes.tensor.factors import factors_of
from shardwright.passes.tensor.propagate import Propagator, Reach

_WORTH_A_GATHER = 0.02
"""The share of a block's weights from which an unpaired matrix is split all the same."""


class Search:
    def __init__(self, propagator: Propagator) -> None:
        self.graph, self.ranks = propagator, propagator.ranks
        self.token_free = token_free_values(propagator.body)
        static = static_values(propagator.body)
        self.weights = {v for v in static - propagator.constants if v.ndim >= 2}
        # An unpaired split is gathered in the end, so it gains nothing by entering the residual.
        edges = {*propagator.body.inputs, *propagator.body.outputs}
        self.at_edges = {
            op
            for op in propagator.rules
            if op.kind == "add" and not edges.isdisjoint((*op.operands, *op.results))
        }

    def run(self) -> None:
        """Fill in `propagator.chosen`."""
        # From the end, so that a sum claims the weights that feed it before they start their own.
        heavy = [op for op in reversed(self.graph.rules) if self._is_heavy(op)]
        branches = {op for each in low_rank_branches(self.graph.body) for op in each.linears}
        ops = [op for op in heavy if op not in branches]
        demands = self.graph.demands
        total = sum(weight.type.numel for weight in self.weights if weight in demands)

        def is_asked_for(reach: Reach) -> bool:
            wanted = (demands[value] for value in reach.shards if value in demands)
            return any(demand.dims or demand.placement for demand in wanted)

        def is_large(reach: Reach) -> bool:
            return self._weights_split(reach) >= _WORTH_A_GATHER * total

        self._choose(ops, True, lambda reach: not reach.boundaries)
        self._choose(ops, True, self._is_paired)
        self._choose(ops, False, lambda reach: is_large(reach) or is_asked_for(reach))
        self._choose(ops, True, is_asked_for)
        for summed in (False, True):
            self._choose([op for op in heavy if op in branches], summed, is_asked_for)

    def _is_heavy(self, op: Op) -> bool:
        """Whether the operator applies a weight matrix to activations, or is the loss."""
        if op.kind == "cross_entropy":
            return True
        has_weight = not self.weights.isdisjoint(op.operands)
        return has_weight and not self.token_free.issuperset(op.results)

    def _choose(self, ops: list[Op], summed: bool, accept: Callable[[Reach], bool]) -> None:
        for op in ops:
            if op in self.graph.chosen:
                continue
            options = [
                (self._cost(reach, tiling), reach)
                for factor in self._factors(op, summed)
                for tiling, reach in self._reaches(op, factor, () if summed else self.at_edges)
                if accept(reach)
            ]
            if options:
                self.graph.chosen.update(min(options, key=lambda option: option[0])[1].splits)

    def _factors(self, op: Op, summed: bool) -> list[str]:
        """The factors that the operator sums over, or else those that only its weight brings."""
        rule = self.graph.rules[op]
        kept = factors_of(rule.results[0])
        weight: list[str] = []
        activation: list[str] = []
        for value, layout in zip(op.operands, rule.operands, strict=True):
            (weight if value in self.weights else activation).extend(factors_of(layout))
        if summed:
            return [factor for factor in dict.fromkeys(weight or activation) if factor not in kept]
        return [factor for factor in weight if factor in kept and factor not in activation]

    def _reaches(
        self, op: Op, factor: str, avoided: Container[Op]
    ) -> Iterator[tuple[Tiling, Reach]]:
        rule = self.graph.rules[op]
        for tiling in _tilings(rule.sizes[factor], self.ranks):
            if rule.allows(factor, tiling) and (
                reach := self.graph.spread(op, {factor: tiling}, avoided)
            ):
                yield tiling, reach
                if not reach.boundaries and reach.sums <= 1 and tiling.units == self.ranks:
                    return

    def _is_paired(self, reach: Reach) -> bool:
        """Whether some weight's output is split, and not only inputs."""
        return any(
            op.results[0] in reach.shards
            and not self.weights.isdisjoint(set(op.operands) & reach.shards.keys())
            for op in reach.splits
            if self._is_heavy(op)
        )

    def _weights_split(self, reach: Reach) -> int:
        split: set[Value] = self.weights & self.graph.demands.keys() & reach.shards.keys()
        return sum(weight.type.numel for weight in split)

    def _cost(self, reach: Reach, tiling: Tiling) -> tuple[float, ...]:
        """Communication first, then a rank's share of the work, then how much is shared out."""
        share = tiling.local_units(self.ranks) / tiling.units
        return reach.boundaries + reach.sums, share, -self._weights_split(reach)


def _tilings(size: int, ranks: int) -> Iterator[Tiling]:
    """Ways to deal out a factor: evenly, or in units that need padding; then the same within
    each of several groups, as for the query heads that share a key head."""
    for repeats in _divisors(size):
        group = size // repeats
        if group % ranks == 0:
            yield Tiling(ranks, (group // ranks,), repeats)
        # Padding within groups can pay only where there are too few groups to go round.
        for units in reversed(_divisors(group)[1:] if repeats < ranks else ()):
            if units % ranks:
                yield Tiling(units, (group // units,), repeats)


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
