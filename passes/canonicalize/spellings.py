"""PyTorch's many spellings of one operation, each rewritten to the one that later passes know.

Dimensions become non-negative and shapes explicit, so that no meaning depends on a size that a
split will change.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase

import torch

from shardwright.ir.builder import Builder, Rewrite, prune, rewrite
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import DEVICE, Op, Value
from shardwright.passes.errors import source_of

Replacement = Value | Sequence[Value] | None
SPELLINGS: dict[str, Rewrite] = {}


def simplify(b: Builder, op: Op) -> Replacement:
    rule = SPELLINGS.get(op.kind)
    return rule(b, op) if rule else None


def spelling(*kinds: str) -> Callable[[Rewrite], Rewrite]:
    def register(rule: Rewrite) -> Rewrite:
        SPELLINGS.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def reshape(b: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    if earlier := b.made_by(x, "reshape"):
        x = earlier.args[0]
    return x if x.shape == shape else b("reshape", x, shape)


def cast(b: Builder, x: Value, dtype: torch.dtype | None) -> Value:
    return x if dtype in (None, x.dtype) else b("to", x, dtype)


def scaled(b: Builder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b("mul", x, factor)


def permute(b: Builder, x: Value, order: Sequence[int]) -> Value:
    moved = [dim for dim, source in enumerate(order) if dim != source]
    if len(moved) == 2:
        return b("transpose", x, *moved)
    return b("permute", x, tuple(order)) if moved else x


def permutation(op: Op) -> list[int]:
    """The operand's dimension behind each dimension of a transpose's or permute's result."""
    x, *dims = op.args
    if op.kind == "permute":
        return [dim % x.ndim for dim in dims[0]]
    order = list(range(x.ndim))
    first, second = dims
    order[first], order[second] = order[second], order[first]
    return order


@spelling("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")
def _identity(b: Builder, op: Op) -> Replacement:
    # Nothing is written in place, and the emitter sees to strides where a kernel minds them.
    # A copy of a complex tensor is kept: it carries out a lazy conjugation.
    return None if op.kind == "clone" and op.result.dtype.is_complex else op.operands[0]


@spelling("_to_copy")
def _cast(b: Builder, op: Op) -> Replacement:
    return cast(b, op.args[0], op.result.dtype)


@spelling("view", "_unsafe_view", "reshape", "_reshape_alias", "view_as", "reshape_as")
@spelling("flatten", "unflatten", "squeeze", "ravel")
def _reshape(b: Builder, op: Op) -> Replacement:
    return reshape(b, op.args[0], op.result.shape)


@spelling("expand", "expand_as", "broadcast_to")
def _expand(b: Builder, op: Op) -> Replacement:
    x, shape = op.args[0], op.result.shape
    return x if x.shape == shape else b("expand", x, shape)


@spelling("new_empty", "new_zeros", "new_ones", "new_full")
def _filled(b: Builder, op: Op) -> Replacement:
    # The operand lends only its dtype. Kept as an operand, it would be gathered for that.
    kind = "zeros" if op.kind == "new_empty" else op.kind.removeprefix("new_")
    return b(kind, op.result.shape, *op.args[2:], dtype=op.result.dtype, device=DEVICE)


@spelling("transpose", "swapaxes", "swapdims", "permute")
def _permute(b: Builder, op: Op) -> Replacement:
    return permute(b, op.args[0], permutation(op)) if op.result.ndim else op.args[0]


@spelling("t", "numpy_T")
def _reverse(b: Builder, op: Op) -> Replacement:
    return permute(b, op.args[0], range(op.result.ndim)[::-1])


@spelling("mT")
def _swap_last(b: Builder, op: Op) -> Replacement:
    return b("transpose", op.args[0], op.result.ndim - 2, op.result.ndim - 1)


@spelling("movedim", "moveaxis")
def _move(b: Builder, op: Op) -> Replacement:
    x, source, destination = op.args
    labelled = torch.empty(tuple(range(x.ndim)), device="meta")
    return permute(b, x, labelled.movedim(source, destination).shape)


@spelling("slice", "narrow")
def _slice(b: Builder, op: Op) -> Replacement:
    x, dim, start = op.args[:3]
    dim %= x.ndim
    if op.result.shape == x.shape:
        return x
    step = op.args[4] if op.kind == "slice" else 1
    start, _, _ = slice(start, None).indices(x.shape[dim])
    return b("slice", x, dim, start, min(start + op.result.shape[dim] * step, x.shape[dim]), step)


@spelling("select")
def _select(b: Builder, op: Op) -> Replacement:
    x, dim, index = op.args
    return b("select", x, dim % x.ndim, index % x.shape[dim])


@spelling("index")
def _index(b: Builder, op: Op) -> Replacement:
    """`x[..., [2], :]` is a slice."""
    x, (*skipped, last) = op.args
    literal = b.made_by(last, "tensor")
    if any(skipped) or literal is None or last.ndim != 1:
        return None
    dim = len(skipped)
    rows = [row + x.shape[dim] * (row < 0) for row in literal.args[0]]
    start, end = rows[0], rows[0] + len(rows)
    is_run = rows == list(range(x.shape[dim]))[start:end]
    return b("slice", x, dim, start, end, 1) if is_run else None


@spelling("repeat", "tile")
def _repeat(b: Builder, op: Op) -> Replacement:
    x, counts = op.args
    x = reshape(b, x, (*[1] * (op.result.ndim - x.ndim), *x.shape))
    return b("repeat", x, (*[1] * (x.ndim - len(counts)), *counts))


@spelling("split", "split_with_sizes", "chunk", "unsafe_chunk", "unsafe_split", "tensor_split")
def _split(b: Builder, op: Op) -> Replacement:
    x, _, dim = op.args
    sizes = tuple(piece.shape[dim] for piece in op.results)
    if sum(sizes) != x.shape[dim]:  # tensor_split's pieces may overlap
        return None
    return b.emit("split_with_sizes", x, sizes, dim % x.ndim) if len(sizes) > 1 else x


@spelling("cat", "concat", "concatenate")
def _cat(b: Builder, op: Op) -> Replacement:
    pieces = tuple(piece for piece in op.args[0] if piece.type.numel) or op.args[0]
    pieces = tuple(cast(b, piece, op.result.dtype) for piece in pieces)
    return b("cat", pieces, op.args[1] % op.result.ndim) if len(pieces) > 1 else pieces[0]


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
    normalized = b("rms_normalize", rows, torch.finfo(x.dtype).eps if eps is None else eps)
    normalized = reshape(b, normalized, x.shape)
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


@spelling("function")
def _function(b: Builder, op: Op) -> Replacement:
    regions = tuple(prune(rewrite(region, simplify)) for region in op.regions)
    results = tuple(Value(result.type) for result in op.results)
    return b.append(replace(op, results=results, regions=regions))
