"""PyTorch's many spellings of one operation, each rewritten to the one that later passes know.

Dimensions become non-negative and shapes explicit, so that no meaning depends on a size that a
split will change. The rules for shapes are here, and the others in `arithmetic`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from shardwright.ir.builder import Builder, Rewrite, prune, rewrite
from shardwright.ir.graph import DEVICE, Op, Value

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


@spelling("function")
def _function(b: Builder, op: Op) -> Replacement:
    regions = tuple(prune(rewrite(region, simplify)) for region in op.regions)
    results = tuple(Value(result.type) for result in op.results)
    return b.append(replace(op, results=results, regions=regions))
