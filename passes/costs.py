"""Arithmetic on one rank for one micro-batch, counting a multiply-add as two operations."""

import math
from collections.abc import Callable

from shardwright.ir import experts, operators
from shardwright.ir.graph import Op, Region, Value
from shardwright.passes.tensor.rules import rule_for


def _contraction(op: Op) -> int:
    return 2 * op.result.type.numel * op.args[0].shape[-1]


def _einsum(op: Op) -> int:
    rule = rule_for(op)
    return 2 * math.prod(rule.sizes.values()) if rule and len(op.operands) > 1 else 0


def convolution_flops(output: Value, weight: Value) -> int:
    return 2 * output.type.numel * math.prod(weight.shape[1:])


def keys_met(attention: Op, k: Value) -> int:
    """In a ring, those of every rank."""
    return k.shape[2] * attention.kwargs.get("ranks", 1)


def _attention(op: Op) -> int:
    q, k = op.args[:2]
    return (2 if op.kwargs["causal"] else 4) * q.type.numel * keys_met(op, k)


def _experts(op: Op) -> int:
    """A token meets only the experts that it chose."""
    _, chosen, _, *matrices = op.args[:5]
    return 2 * chosen.type.numel * sum(math.prod(each.shape[1:]) for each in matrices)


_MATMULS: dict[str, Callable[[Op], int]] = {
    "linear": _contraction,
    "matmul": _contraction,
    "einsum": _einsum,
    "attention": _attention,
    "ring_attention": _attention,
    **dict.fromkeys(["conv2d", "conv3d"], lambda op: convolution_flops(op.result, op.args[1])),
    "experts": _experts,
    "grouped_linear": _contraction,
}

_BACKWARD_PRODUCTS = (
    frozenset({"accumulate_outer", "outer_sum", "attention_backward"}) | experts.WEIGHT_PRODUCTS
)

_FLOPS_PER_ELEMENT = 50
"""About what an accelerator can compute in the time it takes to move one element."""


def matmul_flops(op: Op) -> int:
    if op.kind == "function":
        return sum(map(matmul_flops, op.regions[0].ops))
    return _MATMULS[op.kind](op) if op.kind in _MATMULS else 0


def is_product(op: Op) -> bool:
    """Whether an operator of any phase multiplies matrices."""
    return op.kind in _BACKWARD_PRODUCTS or matmul_flops(op) > 0


def work(forward: Region) -> int:
    """A measure of a forward's time, in FLOPs: matmuls, plus the memory traffic of the rest."""
    written = sum(
        value.type.numel
        for op in forward.ops
        if not operators.may_alias(op)
        for value in op.results
    )
    return sum(map(matmul_flops, forward.ops)) + _FLOPS_PER_ELEMENT * written
