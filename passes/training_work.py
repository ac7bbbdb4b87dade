"""What training asks of each call, worked out before there is a backward to measure."""

from collections.abc import Callable
from functools import cache

from shardwright.ir.graph import Block, Graph, Op, Value
from shardwright.passes.backward import needs_of_calls
from shardwright.passes.backward.differentiate import Needs
from shardwright.passes.costs import matmul_flops


def training_work(graph: Graph, measure: Callable[[Op], int]) -> list[int]:
    """For each call. A backward counts as two forwards, less the gradients that freezing saves."""

    @cache
    def total(block: Block, actual: Needs, unfrozen: Needs) -> int:
        spared = unfrozen.values(block.forward) - actual.values(block.forward)
        return sum(_forwards(op, spared) * measure(op) for op in block.forward.ops)

    needs = needs_of_calls(graph), needs_of_calls(graph, ("trainable", "frozen"))
    return list(map(total, map(graph.block_of, graph.calls), *needs))


def _forwards(op: Op, spared: set[Value]) -> int:
    if not spared.isdisjoint(op.results):
        return 1
    matrices = (value for value in op.operands if value.ndim >= 2)
    is_half = op.kind != "attention" and matmul_flops(op) and not spared.isdisjoint(matrices)
    return 2 if is_half else 3
