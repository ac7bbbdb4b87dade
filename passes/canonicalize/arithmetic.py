"""The spellings of arithmetic, matrix products and `torch.nn`'s layers."""

from string import ascii_lowercase, ascii_uppercase

import torch

from shardwright.ir.autocast import widened
from shardwright.ir.builder import Builder
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import DEVICE, Op, Value
from shardwright.passes.canonicalize.spellings import (
    Replacement,
    cast,
    permute,
    reshape,
    scaled,
    spelling,
)
from shardwright.passes.errors import source_of


@spelling("mul", "multiply", "div", "divide", "true_divide", "add", "sub", "subtract")
def _arithmetic(b: Builder, op: Op) -> Replacement:
    aliases = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
    kind = aliases.get(op.kind, op.kind)
    x, y, *alpha = op.args
    if "rounding_mode" in op.kwargs:
        return None
    factor = op.kwargs.get("alpha", alpha[0] if alpha else 1)
    y = scaled(b, y, factor) if isinstance(y, Value) else y * factor
    # A float is kept even if it is neutral: it may be a layer's index, and layers must look alike.
    if type(y) is int and y == 0 and kind in ("add", "sub") and x.type == op.result.type:
        return x
    return b(kind, x, y)


@spelling("square")
def _square(b: Builder, op: Op) -> Replacement:
    return b("pow", op.args[0], 2)


@spelling("mm", "bmm")
def _matmul(b: Builder, op: Op) -> Replacement:
    return b("matmul", *op.args) if len(op.args) == 2 else None


@spelling("addmm", "baddbmm")
def _add_matmul(b: Builder, op: Op) -> Replacement:
    addend, x, y = op.args
    beta, alpha = op.kwargs.get("beta", 1), op.kwargs.get("alpha", 1)
    if (
        op.kind == "addmm"
        and not y.dtype.is_complex
        and alpha == beta == 1
        and addend.shape == y.shape[1:]
    ):
        return b("linear", x, y, addend, transposed=True)
    product = scaled(b, b("matmul", x, y), alpha)
    return b("add", product, scaled(b, addend, beta)) if beta else product


@spelling("einsum")
def _einsum(b: Builder, op: Op) -> Replacement:
    """Without an arrow, the result has the letters that occur once, in alphabetical order."""
    equation, operands = op.args
    if "->" in equation:
        return None
    once = sorted(letter for letter in equation if letter.isalpha() and equation.count(letter) == 1)
    return b("einsum", f"{equation}->{'...' * ('...' in equation)}{''.join(once)}", operands)


@spelling("tensordot")
def _tensordot(b: Builder, op: Op) -> Replacement:
    x, y, x_dims, y_dims = op.args
    left, right = list(ascii_lowercase[: x.ndim]), list(ascii_uppercase[: y.ndim])
    for x_dim, y_dim in zip(x_dims, y_dims, strict=True):
        right[y_dim] = left[x_dim]
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    return b("einsum", "{},{}->{}".format(*map("".join, (left, right, kept))), (x, y))


@spelling("conv1d")
def _convolution(b: Builder, op: Op) -> Replacement:
    """The bias is added afterwards, so that the sum over input channels can be split."""
    x, weight, bias, *options, groups = op.args
    if bias is None or groups != 1:
        return None
    return b("add", b("conv1d", x, weight, None, *options, groups), b("unsqueeze", bias, 1))


@spelling("linear")
def _linear(b: Builder, op: Op) -> Replacement:
    x, weight, bias = op.args
    if weight.ndim == 2 and not weight.dtype.is_complex:
        if bias is None or bias.shape == op.result.shape[-1:]:
            return None
        product = b("linear", x, weight, None)
    else:
        product = b("matmul", x, permute(b, weight, range(weight.ndim)[::-1]))
    return product if bias is None else b("add", product, bias)


@spelling("embedding")
def _embedding(b: Builder, op: Op) -> Replacement:
    table, ids, padding_idx, scale_grad_by_freq, _sparse = op.args
    if scale_grad_by_freq:
        raise UserError(
            "an embedding with scale_grad_by_freq=True cannot be compiled",
            at=source_of(op),
            note="its gradient depends on how the batch is divided",
            help="leave scale_grad_by_freq out",
        )
    return b("lookup", table, ids, None if padding_idx < 0 else padding_idx)


@spelling("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(b: Builder, op: Op) -> Replacement:
    x, dim = cast(b, op.args[0], op.result.dtype), op.args[1]
    return b(op.kind.lstrip("_"), x, dim % max(x.ndim, 1), None)


@spelling("layer_norm")
def _layer_norm(b: Builder, op: Op) -> Replacement:
    return b("native_layer_norm", *op.args[:5])


@spelling("rms_norm")
def _rms_norm(b: Builder, op: Op) -> Replacement:
    x, shape, weight, eps = op.args
    rows = reshape(b, x, (*x.shape[: -len(shape)], torch.Size(shape).numel()))
    eps = torch.finfo(widened(x.dtype)).eps if eps is None else eps
    normalized = reshape(b, b("rms_normalize", rows, eps), x.shape)
    return normalized if weight is None else b("mul", normalized, weight)


@spelling("group_norm")
def _group_norm(b: Builder, op: Op) -> Replacement:
    x, groups, weight, bias, eps = op.args[:5]
    rows = reshape(b, x, (x.shape[0], groups, torch.Size(x.shape[1:]).numel() // groups))
    y = reshape(b, b("native_layer_norm", rows, rows.shape[-1:], None, None, eps), x.shape)
    y = y if weight is None else b("mul", y, _for_channels(b, weight, x))
    return y if bias is None else b("add", y, _for_channels(b, bias, x))


@spelling("prelu")
def _prelu(b: Builder, op: Op) -> Replacement:
    x, slope = op.args
    return b("where", b("gt", x, 0), x, b("mul", x, _for_channels(b, slope, x))) if x.ndim else None


def _for_channels(b: Builder, vector: Value, x: Value) -> Value:
    """`vector`, shaped to broadcast along the second dimension of `x`."""
    return reshape(b, vector, (vector.type.numel, *[1] * (x.ndim - 2)))


@spelling("glu")
def _glu(b: Builder, op: Op) -> Replacement:
    x, dim = op.args
    values, gates = b.emit("split_with_sizes", x, (op.result.shape[dim],) * 2, dim % x.ndim)
    return b("mul", values, b("sigmoid", gates))


@spelling("dropout", "feature_dropout")
def _dropout(b: Builder, op: Op) -> Replacement:
    x, probability, training = op.args
    if not training or probability == 0:
        return x
    if op.kind == "dropout":
        return b("native_dropout", x, probability, True)
    channels = (*x.shape[:2], *[1] * (x.ndim - 2))
    ones = b("ones", channels, dtype=x.dtype, device=DEVICE)
    return b("mul", x, b("native_dropout", ones, probability, True))
