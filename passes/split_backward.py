"""Split backward: weight gradients get a phase of their own, which a schedule can put off."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from shardwright.ir import experts, operators
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Block, Graph, Op, Region, Value
from shardwright.ir.types import COPY, REPLICATE
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.costs import matmul_flops
from shardwright.passes.recompute import gathers_in, rematerialize
from shardwright.passes.variants import specialize

_WEIGHT_PRODUCTS = frozenset(
    {
        "accumulate_outer",
        "accumulate_rows",
        "outer_sum",
        "lookup_backward",
        *experts.WEIGHT_PRODUCTS,
    }
)


@dataclass(frozen=True)
class SplitBackward(Pass[Graph, Graph]):
    """The new phase has every accumulation, with the products of activations that lead up to it.

    All else stays in the backward: collectives, and cheap reductions such as a bias's sum, whose
    result is far smaller than what it is made from. A block that loops over chunks of its logits
    is not split, since it would have to make them a third time.
    """

    name = "split-backward"
    requires = frozenset({"backward", "recompute"})
    precedes = frozenset({"schedule"})
    gathers: bool = False
    """Keep only this rank's slice of what is gathered for a product, and gather it again."""

    def apply(self, graph: Graph) -> Graph:
        return specialize(graph, [self.gathers] * len(graph.calls), _split)


def _split(block: Block, gathers: bool) -> Block:
    backward = block.phases["backward"]
    if loop_in(backward):
        return replace(block, phases={**block.phases, "weight_grad": Region()})
    static = dataflow.static_values(Region(ops=tuple(block.ops())))
    late = _deferred(backward, static)
    phases = {
        **block.phases,
        "backward": replace(backward, ops=tuple(op for op in backward.ops if op not in late)),
        "weight_grad": Region(ops=tuple(op for op in backward.ops if op in late)),
    }
    regathered = gathers_in(backward.ops, {COPY, REPLICATE}) if gathers else set()
    return rematerialize(Block(block.name, phases), _views_of_weights(block) | regathered)


def _deferred(backward: Region, static: Collection[Value]) -> set[Op]:
    def is_product(op: Op) -> bool:
        """A matmul that reads a weight makes an input's gradient; one that reads none does not."""
        reads_weight = any(operand in static for operand in op.operands)
        return op.kind in _WEIGHT_PRODUCTS or (not reads_weight and matmul_flops(op) > 0)

    # Back from the accumulations, through what only they need, as far as the first product.
    users = backward.users()
    tail: set[Op] = set()
    for op in reversed(backward.ops):
        is_fixed = op.kind in operators.COMMUNICATING or operators.is_random(op)
        is_returned = any(result in backward.outputs for result in op.results)
        readers = (user for result in op.results for user in users[result])
        if not (is_fixed or is_returned) and all(u in tail and not is_product(u) for u in readers):
            tail.add(op)

    deferred: set[Op] = set()
    results: set[Value] = set()
    for op in filter(tail.__contains__, backward.ops):
        accumulates = op.kind in operators.ACCUMULATES
        if accumulates or is_product(op) or not results.isdisjoint(op.operands):
            deferred.add(op)
            results.update(op.results)
    return deferred


def _views_of_weights(block: Block) -> set[Op]:
    """To keep one of these would keep the whole of a gathered bucket alive."""
    views: set[Op] = set()
    aliases: set[Value] = set()
    for op in block.ops():
        if op.kind == "weight" or (operators.may_alias(op) and aliases & set(op.operands[:1])):
            views.add(op)
            aliases.update(op.results)
    return views
