"""The operators of a mixture of experts.

A model has one, `experts`, until the open-experts pass turns it into the others. Those work on
rows: one for each token and each expert that it chose, sorted by expert. `runtime/experts.py`
says what they compute.
"""

from collections.abc import Callable, Container

import torch

from shardwright.ir.autocast import widened
from shardwright.ir.graph import Graph, Op, Value
from shardwright.ir.types import TensorType

Types = tuple[TensorType, ...]

WEIGHT_PRODUCTS = frozenset({"grouped_outer", "accumulate_grouped"})


def features(matrices: Value, transposed: bool = False) -> tuple[int, int]:
    """The inputs and outputs of matrices stacked as [experts, out, in], or [experts, in, out]."""
    _, rows, columns = matrices.shape
    return (rows, columns) if transposed else (columns, rows)


def stage_runs(graph: Graph, chunks: Container[int], kind: str) -> bool:
    """Whether a block in these chunks has an operator of this kind."""
    blocks = {graph.block_of(call) for call in graph.calls if call.chunk in chunks}
    return any(op.kind == kind for block in blocks for op in block.ops())


def is_gated(op: Op) -> bool:
    """Whether the activation of an `experts` takes two halves of the first product."""
    return len(op.regions[0].inputs) == 2


def _experts(
    x: Value,
    chosen: Value,
    weights: Value,
    up: Value,
    down: Value,
    up_bias: Value | None,
    *,
    transposed: bool = False,
    interleaved: bool = False,
) -> Types:
    """x is [tokens, in]. `chosen` and `weights` are [tokens, k].

    Its region is the elementwise activation, on tensors of any shape. If that has two inputs, they
    are the halves of the first product, or with `interleaved` its even and odd features.
    """
    if chosen.shape != weights.shape or x.shape != (chosen.shape[0], features(up, transposed)[0]):
        raise ValueError(f"{x.shape} does not fit choices of {chosen.shape} and {up.shape}")
    return (TensorType((x.shape[0], features(down, transposed)[1]), x.dtype),)


def _grouped_linear(
    rows: Value, matrices: Value, counts: Value, bias: Value | None, *, transposed: bool = False
) -> Types:
    inputs, outputs = features(matrices, transposed)
    if (rows.shape[1], rows.dtype, counts.shape) != (inputs, matrices.dtype, matrices.shape[:1]):
        raise ValueError(f"rows of {rows.type} do not fit matrices of {matrices.type}")
    return (TensorType((rows.shape[0], outputs), rows.dtype),)


SIGNATURES: dict[str, Callable[..., Types]] = {
    "experts": _experts,
    # The row of each choice, and each expert's number of rows. The counts lie on the host.
    "sort_by_expert": lambda chosen, experts: (
        TensorType(chosen.shape, torch.int64),
        TensorType((experts,), torch.int64),
    ),
    "spread_rows": lambda x, places: (TensorType((places.type.numel, x.shape[1]), x.dtype),),
    "grouped_linear": _grouped_linear,
    "combine_rows": lambda rows, places, weights: (
        TensorType((places.shape[0], rows.shape[1]), rows.dtype),
    ),
    "combine_rows_backward": lambda dy, rows, places, weights: (
        TensorType(rows.shape, rows.dtype),
        TensorType(weights.shape, weights.dtype),
    ),
    # The gradients of a grouped linear's matrices and of its biases.
    "grouped_outer": lambda a, b, counts: (
        TensorType((*counts.shape, a.shape[1], b.shape[1]), a.dtype),
    ),
    "grouped_sum": lambda rows, counts: (
        TensorType((*counts.shape, rows.shape[1]), widened(rows.dtype)),
    ),
    "accumulate_grouped": lambda name, a, b, counts: (),
    # The balance-loss pass marks the routing weights, which it hands on unchanged.
    "balanced": lambda weights, logits, counts, targets, weight, sigmoid=False: (
        TensorType(weights.shape, weights.dtype),
    ),
    "count_choices": lambda chosen, targets, experts: (
        TensorType((targets.shape[0], experts), torch.float32),
    ),
    # The gradient with which the step's backward starts at its summed loss.
    "loss_scale": lambda: (TensorType((), torch.float32),),
    "balance_gradient": lambda logits, *_, **__: (TensorType(logits.shape, logits.dtype),),
}
