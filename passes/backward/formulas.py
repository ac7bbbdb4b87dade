"""Gradients written by hand: for the IR's own operators, and where PyTorch's would read badly.

A formula gets the gradient of each result (None where there is none) and returns one for each
operand. It may leave broadcasting to its caller and compute gradients that nobody needs. It
returns None to have PyTorch's formula used instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.ir import context, dispatch
from shardwright.ir.builder import Builder
from shardwright.ir.graph import DEVICE, Op, Value
from shardwright.passes.canonicalize.spellings import permutation, permute, reshape
from shardwright.passes.tensor.rules import einsum_terms

Gradients = Sequence[Value | None] | None
Formula = Callable[..., Gradients]
FORMULAS: dict[str, Formula] = {}


def formula(*kinds: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(kinds, function))
        return function

    return register


def apply_formula(b: Builder, op: Op, incoming: Sequence[Value | None]) -> Gradients:
    """None where there is no formula. These hold for real numbers only: none conjugates."""
    is_complex = any(value.dtype.is_complex for value in (*op.operands, *op.results))
    if op.kind not in FORMULAS or (is_complex and op.kind not in ("to", "function")):
        return None
    return FORMULAS[op.kind](b, op, *incoming)


def zeros_like(b: Builder, value: Value) -> Value:
    return b("zeros", value.shape, dtype=value.dtype, device=DEVICE)


def sum_to_shape(
    b: Builder, x: Value, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> Value:
    """Undo broadcasting. A sum, if one is needed, gives `dtype`."""
    options = {} if dtype in (None, x.dtype) else {"dtype": dtype}
    leading = x.ndim - len(shape)
    stretched = tuple(leading + d for d, size in enumerate(shape) if size != x.shape[leading + d])
    if stretched:
        return reshape(b, b("sum", x, (*range(leading), *stretched), True, **options), shape)
    return b("sum", x, tuple(range(leading)), False, **options) if leading else x


def _of_values(args: Sequence[Any], gradients: Sequence[Callable[[], Value]]) -> Gradients:
    """The gradients of those arguments that are tensors."""
    return [make() for arg, make in zip(args, gradients, strict=True) if isinstance(arg, Value)]


@formula("add", "to", "expand", "retag")
def _pass_through(b: Builder, op: Op, dy: Value) -> Gradients:
    return [dy] * len(op.operands)


@formula("watch")
def _watch(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b("watch", dy)]


@formula("sub")
def _sub(b: Builder, op: Op, dy: Value) -> Gradients:
    return _of_values(op.args, [lambda: dy, lambda: b("neg", dy)])


@formula("mul")
def _mul(b: Builder, op: Op, dy: Value) -> Gradients:
    x, y = op.args
    return _of_values(op.args, [lambda: b("mul", dy, y), lambda: b("mul", dy, x)])


@formula("div")
def _div(b: Builder, op: Op, dy: Value) -> Gradients:
    if op.kwargs:
        return None
    dx = b("div", dy, op.args[1])
    return _of_values(op.args, [lambda: dx, lambda: b("neg", b("mul", dx, op.result))])


@formula("reshape", "unsqueeze")
def _reshape(b: Builder, op: Op, dy: Value) -> Gradients:
    return [reshape(b, dy, op.args[0].shape)]


@formula("transpose", "permute")
def _permute(b: Builder, op: Op, dy: Value) -> Gradients:
    order = permutation(op)
    return [permute(b, dy, [order.index(dim) for dim in range(dy.ndim)])]


@formula("split_with_sizes", "unbind")
def _join(b: Builder, op: Op, *pieces: Value | None) -> Gradients:
    filled = tuple(piece or zeros_like(b, r) for piece, r in zip(pieces, op.results, strict=True))
    return [b("stack" if op.kind == "unbind" else "cat", filled, op.args[-1])]


@formula("cat")
def _cat(b: Builder, op: Op, dy: Value) -> Gradients:
    pieces, dim = op.args
    return b.emit("split_with_sizes", dy, tuple(piece.shape[dim] for piece in pieces), dim)


@formula("stack")
def _stack(b: Builder, op: Op, dy: Value) -> Gradients:
    return b.emit("unbind", dy, op.args[1])


@formula("matmul")
def _matmul(b: Builder, op: Op, dy: Value) -> Gradients:
    x, y = op.args
    if min(x.ndim, y.ndim) < 2:
        return None

    def transposed(matrix: Value) -> Value:
        return b("transpose", matrix, matrix.ndim - 2, matrix.ndim - 1)

    return [b("matmul", dy, transposed(y)), b("matmul", transposed(x), dy)]


@formula("einsum")
def _einsum(b: Builder, op: Op, dy: Value) -> Gradients:
    """An operand's gradient is the same einsum, with the result in that operand's place."""
    if not (found := einsum_terms(op)) or any("..." in term for term in found[0]):
        return None
    terms, result = ["".join(term) for term in found[0]], "".join(found[1])
    sizes = {
        pair
        for t, x in zip(terms, op.operands, strict=True)
        for pair in zip(t, x.shape, strict=True)
    }
    letters = "".join([*terms, result])
    if len(sizes) != len(set(letters)) or any(letters.count(letter) == 1 for letter in letters):
        return None  # an operand is broadcast, or summed by itself
    return [
        b(
            "einsum",
            f"{','.join([result, *terms[:n], *terms[n + 1 :]])}->{term}",
            (dy, *op.operands[:n], *op.operands[n + 1 :]),
        )
        for n, term in enumerate(terms)
    ]


@formula("linear")
def _linear(b: Builder, op: Op, dy: Value) -> Gradients:
    x, weight, _ = op.args
    if op.kwargs.get("transposed"):
        return [b("linear", dy, weight, None), b("outer_sum", x, dy), dy]
    return [b("linear", dy, weight, None, transposed=True), b("outer_sum", dy, x), dy]


@formula("grouped_linear")
def _grouped_linear(b: Builder, op: Op, dy: Value) -> Gradients:
    rows, matrices, counts, _ = op.args
    options, factors = ({}, (rows, dy)) if op.kwargs else ({"transposed": True}, (dy, rows))
    d_rows = b("grouped_linear", dy, matrices, counts, None, **options)
    return [d_rows, b("grouped_outer", *factors, counts), None, b("grouped_sum", dy, counts)]


@formula("spread_rows")
def _spread_rows(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b("combine_rows", dy, op.args[1], None)]


@formula("combine_rows")
def _combine_rows(b: Builder, op: Op, dy: Value) -> Gradients:
    d_rows, d_weights = b.emit("combine_rows_backward", dy, *op.args)
    return [d_rows, None, d_weights]


@formula("balanced")
def _balanced(b: Builder, op: Op, dy: Value) -> Gradients:
    return [dy, b("balance_gradient", *op.args[1:], b("loss_scale"), **op.kwargs)]


@formula(*dispatch.INVERSES)
def _moved_rows(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b(dispatch.INVERSES[op.kind], dy, op.args[1], **op.kwargs)]


@formula("unflatten")
def _unflatten(b: Builder, op: Op, dy: Value) -> Gradients:
    _, dim, sizes = op.args
    return [b("flatten", dy, dim, dim + len(sizes) - 1)]


@formula("lookup")
def _lookup(b: Builder, op: Op, dy: Value) -> Gradients:
    table, ids, padding_idx = op.args
    return [b("lookup_backward", dy, ids, table.shape[0], padding_idx, **op.kwargs)]


@formula("native_layer_norm")
def _layer_norm(b: Builder, op: Op, dy: Value, *_statistics: None) -> Gradients:
    x, shape, weight, bias, _eps = op.args
    _, mean, rstd = op.results
    wanted = (True, weight is not None, bias is not None)
    return b.emit("native_layer_norm_backward", dy, x, shape, mean, rstd, weight, bias, wanted)


@formula("rms_normalize")
def _rms_normalize(b: Builder, op: Op, dy: Value, _: None) -> Gradients:
    return [b("rms_normalize_backward", dy, *op.results)]


@formula("scaled_rms_norm")
def _scaled_rms_norm(b: Builder, op: Op, dy: Value, _: None) -> Gradients:
    return b.emit("scaled_rms_norm_backward", dy, *op.operands, op.results[1])


@formula("rotary", "rotary_heads")
def _rotary(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b(f"{op.kind}_backward", dy, *op.args[1:], **op.kwargs)]


@formula("gated")
def _gated(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b("gated_backward", dy, *op.args, **op.kwargs)]


@formula("native_dropout")
def _dropout(b: Builder, op: Op, dy: Value, _: None) -> Gradients:
    kept = 1 - op.args[1]
    return [b("native_dropout_backward", dy, op.results[1], 1 / kept if kept else 0.0)]


@formula(*context.TRANSPOSES)
def _across_positions(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b(context.TRANSPOSES[op.kind], dy, *op.args[1:], **op.kwargs)]


@formula("attention", "ring_attention")
def _attention(b: Builder, op: Op, dy: Value, _: None) -> Gradients:
    return b.emit(f"{op.kind}_backward", dy, *op.args, *op.results, **op.kwargs)


@formula("cross_entropy", "shard_cross_entropy")
def _cross_entropy(b: Builder, op: Op, dy: Value, _: None) -> Gradients:
    return [b(f"{op.kind}_backward", dy, op.results[1], op.args[1], **op.kwargs)]


@formula("merge_cross_entropy")
def _merge_cross_entropy(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b("merge_cross_entropy_backward", dy, *op.args)]


@formula("mask_padding")
def _mask_padding(b: Builder, op: Op, dy: Value) -> Gradients:
    return [b("mask_padding", dy, 0.0, **op.kwargs)]


@formula("function")
def _function(b: Builder, op: Op, *incoming: Value | None) -> Gradients:
    outputs = zip(incoming, op.results[: op.kwargs["outputs"]], strict=False)
    gradients = [gradient or zeros_like(b, output) for gradient, output in outputs]
    return b.inline(op.regions[1], [*op.operands, *op.results, *gradients])
