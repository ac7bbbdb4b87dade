"""The sharding rules of operators that only move elements: views, pieces, repeats and indices."""

import math
from itertools import pairwise

from shardwright.ir.graph import Op
from shardwright.passes.canonicalize.spellings import permutation
from shardwright.passes.tensor.factors import Layout, Pieces, Rule, from_terms
from shardwright.passes.tensor.rule_makers import (
    MakeRule,
    dimension_words,
    working_along,
)


def _permute(op: Op) -> Rule:
    return from_terms(
        op, [dimension_words(op.result.ndim)], [[f"d{dim}" for dim in permutation(op)]]
    )


def _reshape(op: Op) -> Rule:
    """Cut both shapes into a common row of factors. Where none exists, a stretch stays whole."""
    shapes = op.args[0].shape, op.result.shape
    edges = [[math.prod(shape[:end]) for end in range(len(shape) + 1)] for shape in shapes]
    marks = sorted({*edges[0], *edges[1]})
    clean = [m for m in marks if all(m % other == 0 or other % m == 0 for other in marks)]
    sizes: dict[str, int] = {}
    whole: set[str] = set()
    layouts: list[Layout] = []
    for side, bounds in enumerate(edges):
        dims = []
        for start, end in pairwise(bounds):
            cuts = sorted({start, end, *(mark for mark in clean if start < mark < end)})
            factors = []
            for low, high in pairwise(cuts):
                common = low in clean and high in clean and not any(low < m < high for m in marks)
                factor = f"{low}:{high}" if common else f"{low}:{high}@{side}"
                sizes[factor] = high // low
                whole.update(() if common else [factor])
                factors.append(factor)
            dims.append(tuple(factors))
        layouts.append(tuple(dims))
    return Rule((layouts[0],), (layouts[1],), sizes, frozenset(whole))


def _pieces(op: Op, dim: int, joined_is_operand: bool) -> Rule:
    pieces = op.results if joined_is_operand else op.operands
    names = tuple(f"piece{index}" for index in range(len(pieces)))
    words = dimension_words(pieces[0].ndim)
    sizes = dict(zip(words, pieces[0].shape, strict=True))
    sizes.update((name, piece.shape[dim]) for name, piece in zip(names, pieces, strict=True))

    def layout(middle: tuple[str, ...] | Pieces) -> Layout:
        return tuple(middle if index == dim else (word,) for index, word in enumerate(words))

    joined, apart = (layout(Pieces(names)),), tuple(layout((name,)) for name in names)
    return Rule(joined, apart, sizes) if joined_is_operand else Rule(apart, joined, sizes)


def _stack(op: Op) -> Rule:
    words = dimension_words(op.result.ndim, [op.args[1]])
    return from_terms(op, [[word for word in words if word != "_"]] * len(op.operands), [words])


def _slice(op: Op) -> Rule | None:
    x, dim, start, _, step = op.args
    if start >= step or op.result.shape[dim] * step != x.shape[dim]:
        return working_along(op, [dim])
    # Every step-th element of the whole dimension, as interleaved layouts take.
    words = dimension_words(x.ndim)
    strided = [f"{word} step" if index == dim else word for index, word in enumerate(words)]
    return from_terms(op, [strided], [words], whole=["step"])


def _repeat_interleave(op: Op) -> Rule | None:
    if len(op.args) != 3 or not all(isinstance(arg, int) for arg in op.args[1:]):
        return None
    words, dim = dimension_words(op.result.ndim), op.args[2] % op.result.ndim
    repeated = [f"{word} copy" if index == dim else word for index, word in enumerate(words)]
    return from_terms(op, [words], [repeated], whole=["copy"])


def _repeat(op: Op) -> Rule | None:
    x, counts = op.args
    if len(counts) != x.ndim:
        return None
    return working_along(op, [dim for dim, count in enumerate(counts) if count != 1])


def _pad(op: Op) -> Rule | None:
    if op.kind == "pad" and op.args[2] != "constant":
        return None
    amounts = op.args[1]
    return working_along(op, [-1 - index // 2 for index, amount in enumerate(amounts) if amount])


def _index(op: Op) -> Rule | None:
    """Neighbouring dimensions are indexed, and give way to the indices' common shape."""
    x, indices = op.args
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if dims != list(range(dims[0], dims[-1] + 1)):
        return None
    return _picking(op, dims[0], len(dims), op.result.ndim - x.ndim + len(dims))


def _index_select(op: Op) -> Rule | None:
    x, dim, _ = op.args
    return _picking(op, dim % x.ndim, 1, 1) if x.ndim else None


def _picking(op: Op, first: int, before: int, after: int) -> Rule:
    """From `first` on, `before` dimensions become `after` others. None of these is split."""
    x, *indices = op.operands
    words = dimension_words(x.ndim, range(first, first + before))
    picked = [*words[:first], *["_"] * after, *words[first + before :]]
    return from_terms(op, [words, *(["_"] * index.ndim for index in indices)], [picked])


def _take_along_dim(op: Op) -> Rule | None:
    dim = op.args[2]
    words = dimension_words(op.result.ndim, [dim or 0])
    return None if dim is None else from_terms(op, [words, words], [words])


def _unfold(op: Op) -> Rule:
    words = dimension_words(op.args[0].ndim, [op.args[1]])
    return from_terms(op, [words], [[*words, "_"][: op.result.ndim]])


MOVING_RULES: dict[str, MakeRule] = {
    **dict.fromkeys(["transpose", "permute"], _permute),
    **dict.fromkeys(["reshape", "unsqueeze"], _reshape),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    "split_with_sizes": lambda op: _pieces(op, op.args[2], joined_is_operand=True),
    "cat": lambda op: _pieces(op, op.args[1], joined_is_operand=False),
    "stack": _stack,
    "slice": _slice,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "index": _index,
    "index_select": _index_select,
    "take_along_dim": _take_along_dim,
    "unfold": _unfold,
}
