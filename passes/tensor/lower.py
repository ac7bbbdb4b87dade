"""Rewriting a block for the chosen splits: placements, conversions and masks for padding.

Any choice of splits gives a correct block; the search only makes it a cheap one.
"""

from collections.abc import Mapping
from dataclasses import replace

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.operators import conversion
from shardwright.ir.types import COPY, LOCAL, PARTIAL, REPLICATE, Placement, Shard, TensorType
from shardwright.passes.canonicalize.spellings import cast, reshape
from shardwright.passes.tensor.branches import Branch, find_sharing
from shardwright.passes.tensor.local import Site, padding_value, run_locally
from shardwright.passes.tensor.propagate import Propagator
from shardwright.passes.tensor.rules import broadcasts_freely


class Lowering:
    def __init__(self, plan: Propagator, shared: set[Value], axis: str) -> None:
        """`shared` holds the weights that other calls use too."""
        self.plan, self.shared, self.axis, self.ranks = plan, shared, axis, plan.ranks
        self.b = Builder()
        self.made: dict[Value, Value] = {}
        self.converted: dict[tuple[Value, Placement], Value] = {}
        self.masked: dict[tuple[Value, float], Value] = {}
        self.sharing = find_sharing(plan.body, self._split_needs)

    def run(self, edges: Mapping[Value, Placement]) -> Region:
        """`edges` places the block's inputs and outputs; those left out are replicated."""
        body = self.plan.body
        for value in body.inputs:
            self.made[value] = self._moved(value, edges.get(value, REPLICATE))
        summed = self.sharing.summed
        put_off = {op for each in summed.values() for op in (*each.layer[1:], *each.low_rank)}
        for op in (op for op in body.ops if op not in put_off):
            self.b.origin = op.origin
            if op.kind == "weight" and op.result in self.plan.demands:
                weight = self._moved(op.result, self._weight_placement(op.result))
                results = self.b.append(replace(op, results=(weight,)))
            elif op in summed:
                results = (self._sum_with_layer(summed[op]),)
            else:
                results = self._lower(op)
            self.made.update(zip(op.results, results, strict=True))
        outputs = [self._placed(value, edges.get(value, REPLICATE)) for value in body.outputs]
        return self.b.region((self.made[value] for value in body.inputs), outputs)

    def _moved(self, value: Value, placement: Placement) -> Value:
        return Value(value.type.distributed(self.axis, placement, self.ranks), value.name)

    def _needs(self, op: Op) -> list[Placement]:
        """The placement that an operator needs of each operand."""
        return [COPY] * len(op.operands) if op in self.sharing.local else self._split_needs(op)

    def _split_needs(self, op: Op) -> list[Placement]:
        if op not in self.plan.chosen:
            return [REPLICATE] * len(op.operands)
        rule, split = self.plan.rules[op], self.plan.chosen[op]
        return [
            rule.shard(layout, split) or (COPY if value.dtype.is_floating_point else REPLICATE)
            for value, layout in zip(op.operands, rule.operands, strict=True)
        ]

    def _weight_placement(self, weight: Value) -> Placement:
        if (settled := self.plan.demands[weight].placement) is not None:
            return settled
        needs = [
            need
            for user in self.plan.users[weight]
            for operand, need in zip(user.operands, self._needs(user), strict=True)
            if operand is weight
        ]
        # The sum that a copy owes is paid once in a step, not in every micro-batch.
        if set(needs) == {COPY} and weight not in self.shared:
            return COPY
        return next((need for need in needs if isinstance(need, Shard)), REPLICATE)

    def _placed(self, original: Value, placement: Placement) -> Value:
        value = self.made[original]
        current = value.type.placement(self.axis)
        if current in (placement, LOCAL):
            return value
        if (original, placement) not in self.converted:
            if conversion(current, placement) is None:
                value = self._placed(original, REPLICATE)
            self.converted[original, placement] = self.b.convert(
                value, self.axis, placement, self.ranks
            )
        return self.converted[original, placement]

    def _sum_with_layer(self, branch: Branch) -> Value:
        """Add a branch to its layer's partial sum. The layer's bias follows the reduction."""
        (product, *after), (*before, up) = branch.layer, branch.low_rank
        for op in before:
            self.b.origin = op.origin
            (low,) = self._lower(op)
            low.type, self.made[op.result] = low.type.placed(self.axis, LOCAL), low
        own, self.b.origin = self.made[product.result], up.origin
        low = reshape(self.b, low, (*own.shape[:-1], low.shape[-1]))
        term = self.b("linear", low, self._placed(up.args[1], COPY), None, **up.kwargs)
        term.type, term.name = own.type, up.result.name
        self.b.origin = branch.add.origin
        total = self.made[product.result] = self.b("add", own, term)
        total.type, total.name = own.type, branch.add.result.name
        for op in after:
            self.b.origin = op.origin
            (total,) = self._lower(op)
            self.made[op.result] = total
        return total

    def _lower(self, op: Op) -> tuple[Value, ...]:
        needs = self._needs(op)
        operands = [
            self._placed(value, need) for value, need in zip(op.operands, needs, strict=True)
        ]
        if op in self.sharing.local:
            result = Value(op.result.type.placed(self.axis, LOCAL), op.result.name)
            return self.b.append(replace(op.on(operands), results=(result,)))
        if op not in self.plan.chosen:
            results = tuple(Value(value.type, value.name) for value in op.results)
            return self.b.append(replace(op.on(operands), results=results))

        rule, split = self.plan.rules[op], self.plan.chosen[op]
        placements = [rule.shard(layout, split) or PARTIAL for layout in rule.results]
        types = tuple(self._moved(v, p).type for v, p in zip(op.results, placements, strict=True))
        unsplit = [
            not isinstance(need, Shard) and value not in self.plan.constants
            for value, need in zip(op.operands, needs, strict=True)
        ]
        # Padding may hold anything, NaN included, until it would enter a sum: a partial result
        # here, or in the backward the gradient of an operand that lacks the split factor.
        padded = any(tiling.is_padded(self.ranks) for tiling in split.values())
        if padded and broadcasts_freely(op):
            operands = [
                self._broadcast(value, types[0]) if lacks else value
                for value, lacks in zip(operands, unsplit, strict=True)
            ]
            unsplit = []
        if padded:
            sums = any(unsplit) or PARTIAL in placements
            operands = [
                self._mask(value, padding_value(op)) if self._is_exposed(op, old, sums) else value
                for old, value in zip(op.operands, operands, strict=True)
            ]
        results = tuple(run_locally(self.b, Site(op.on(operands), types, self.axis, self.ranks)))
        for old, new in zip(op.results, results, strict=True):
            new.name = old.name
        if padded and any(unsplit):
            results = tuple(self._mask(result, 0.0) for result in results)
        return results

    def _broadcast(self, value: Value, result: TensorType) -> Value:
        """Stretch an operand along the split dimension, so that its gradient can be masked before
        it is summed. Zeros in the other operands would not do: a quotient makes NaN of them."""
        shard = result.placement(self.axis)
        if not (value.dtype.is_floating_point and result.dtype.is_floating_point):
            return value
        assert isinstance(shard, Shard)
        shape = [*[1] * (len(result.shape) - value.ndim), *value.shape]
        shape[shard.dim] = result.shape[shard.dim]
        stretched = self.b("expand", cast(self.b, value, result.dtype), tuple(shape))
        stretched.type, stretched.name = stretched.type.placed(self.axis, shard), value.name
        return self._mask(stretched, 0.0)

    def _is_exposed(self, op: Op, operand: Value, sums: bool) -> bool:
        """A weight's padding must get no gradient; masking a matrix's neighbours ensures that."""
        if operand in self.plan.demands:
            return not (sums and op.kind in ("linear", "lookup", "experts"))
        return sums

    def _mask(self, value: Value, fill: float) -> Value:
        if not isinstance(value.type.placement(self.axis), Shard):
            return value
        if (value, fill) not in self.masked:
            earlier = self.b.made_by(value, "mask_padding")
            masked = self.b(
                "mask_padding", earlier.args[0] if earlier else value, fill, axis=self.axis
            )
            masked.type, masked.name = value.type, value.name
            self.masked[value, fill] = self.masked[masked, fill] = masked
        return self.masked[value, fill]
