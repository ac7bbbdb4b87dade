"""One sharding rule for each operator. An operator without one runs whole on every rank."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

from shardwright.ir import aten, operators
from shardwright.ir.graph import Op
from shardwright.passes.canonicalize.spellings import permutation
from shardwright.passes.tensor.factors import Layout, Pieces, Rule, from_terms, rule

MakeRule = Callable[[Op], Rule | None]


def rule_for(op: Op) -> Rule | None:
    make = _maker(op.kind)
    # Collectives take no complex numbers, which a partial sum or its gradient would need.
    tensors = (*op.operands, *op.results)
    unfit = any(value.type.numel == 0 or value.dtype.is_complex for value in tensors)
    return make(op) if make and not unfit else None


def _maker(kind: str) -> MakeRule | None:
    tagged = operators.is_aten(kind) and aten.is_pointwise(kind)
    return SHARDING_RULES.get(kind, pointwise if tagged else None)


def is_pointwise(op: Op) -> bool:
    return _maker(op.kind) is pointwise


def broadcasts_freely(op: Op) -> bool:
    """Whether an operator gives the same result for an operand that is expanded beforehand."""
    return (is_pointwise(op) or op.kind == "function") and op.kind not in ("expand", "masked_fill")


def spec(text: str, **options: str) -> MakeRule:
    return lambda op: rule(op, text, **options)


def pointwise(op: Op) -> Rule:
    return from_terms(op, [["..."]] * len(op.operands), [["..."]] * len(op.results))


def _words(ndim: int, hidden: Iterable[int] = ()) -> list[str]:
    dims = {dim % max(ndim, 1) for dim in hidden}
    return ["_" if dim in dims else f"d{dim}" for dim in range(ndim)]


def _dims(arg: int | tuple[int, ...] | None, ndim: int) -> list[int]:
    if isinstance(arg, int):
        return [arg % max(ndim, 1)]
    return [dim % max(ndim, 1) for dim in arg] if arg else list(range(ndim))


def _along(op: Op, dims: Iterable[int]) -> Rule | None:
    """For an operator that works along `dims` and treats each index of the others alike."""
    x = op.operands[0]
    words = _words(x.ndim, dims)
    terms = []
    for value in (*op.operands, *op.results):
        term = words if value.ndim == x.ndim else [word for word in words if word != "_"]
        kept = [size for size, word in zip(x.shape, words, strict=True) if word != "_"]
        if len(term) != value.ndim:
            return None
        if [size for size, word in zip(value.shape, term, strict=True) if word != "_"] != kept:
            return None
        terms.append(term)
    return from_terms(op, terms[: len(op.operands)], terms[len(op.operands) :])


def along(position: int) -> MakeRule:
    """The argument at `position` names the dimensions that the operator works along."""

    def make(op: Op) -> Rule | None:
        arg = op.args[position] if position < len(op.args) else None
        if not isinstance(arg, int | tuple | None) or isinstance(arg, bool):
            return None
        return _along(op, _dims(arg, op.operands[0].ndim))

    return make


def _extreme(op: Op) -> Rule | None:
    return pointwise(op) if len(op.operands) == 2 else along(1)(op)


def _sum(op: Op) -> Rule:
    x = op.args[0]
    summed = _dims(op.args[1] if len(op.args) > 1 else None, x.ndim)
    words = _words(x.ndim, summed)
    kept = words if op.result.ndim == x.ndim else [word for word in words if word != "_"]
    return from_terms(op, [_words(x.ndim)], [kept])


def _permute(op: Op) -> Rule:
    return from_terms(op, [_words(op.result.ndim)], [[f"d{dim}" for dim in permutation(op)]])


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
    words = _words(pieces[0].ndim)
    sizes = dict(zip(words, pieces[0].shape, strict=True))
    sizes.update((name, piece.shape[dim]) for name, piece in zip(names, pieces, strict=True))

    def layout(middle: tuple[str, ...] | Pieces) -> Layout:
        return tuple(middle if index == dim else (word,) for index, word in enumerate(words))

    joined, apart = (layout(Pieces(names)),), tuple(layout((name,)) for name in names)
    return Rule(joined, apart, sizes) if joined_is_operand else Rule(apart, joined, sizes)


def _stack(op: Op) -> Rule:
    words = _words(op.result.ndim, [op.args[1]])
    return from_terms(op, [[word for word in words if word != "_"]] * len(op.operands), [words])


def _slice(op: Op) -> Rule | None:
    x, dim, start, _, step = op.args
    if start >= step or op.result.shape[dim] * step != x.shape[dim]:
        return _along(op, [dim])
    # Every step-th element of the whole dimension, as interleaved layouts take.
    words = _words(x.ndim)
    strided = [f"{word} step" if index == dim else word for index, word in enumerate(words)]
    return from_terms(op, [strided], [words], whole=["step"])


def _repeat_interleave(op: Op) -> Rule | None:
    if len(op.args) != 3 or not all(isinstance(arg, int) for arg in op.args[1:]):
        return None
    words, dim = _words(op.result.ndim), op.args[2] % op.result.ndim
    repeated = [f"{word} copy" if index == dim else word for index, word in enumerate(words)]
    return from_terms(op, [words], [repeated], whole=["copy"])


def _repeat(op: Op) -> Rule | None:
    x, counts = op.args
    if len(counts) != x.ndim:
        return None
    return _along(op, [dim for dim, count in enumerate(counts) if count != 1])


def _pad(op: Op) -> Rule | None:
    if op.kind == "pad" and op.args[2] != "constant":
        return None
    amounts = op.args[1]
    return _along(op, [-1 - index // 2 for index, amount in enumerate(amounts) if amount])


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
    words = _words(x.ndim, range(first, first + before))
    picked = [*words[:first], *["_"] * after, *words[first + before :]]
    return from_terms(op, [words, *(["_"] * index.ndim for index in indices)], [picked])


def _take_along_dim(op: Op) -> Rule | None:
    dim = op.args[2]
    words = _words(op.result.ndim, [dim or 0])
    return None if dim is None else from_terms(op, [words, words], [words])


def _unfold(op: Op) -> Rule:
    words = _words(op.args[0].ndim, [op.args[1]])
    return from_terms(op, [words], [[*words, "_"][: op.result.ndim]])


def _convolution(op: Op) -> Rule | None:
    if op.args[-1] != 1:  # in groups
        return None
    return rule(op, "... i _, o i _, o -> ... o _", whole="i" if op.args[2] else "")


def _linear(op: Op) -> Rule | None:
    if op.args[1].ndim != 2:
        return None
    weight = "i o" if op.kwargs.get("transposed") else "o i"
    # The tensor pass takes biases off first, so that a sum is not owed on them.
    return rule(op, f"... i, {weight}, o -> ... o", whole="i" if op.args[2] else "")


def _matmul(op: Op) -> Rule | None:
    both_matrices = all(operand.ndim >= 2 for operand in op.operands)
    return rule(op, "... m k, ... k n -> ... m n") if both_matrices else None


def einsum_terms(op: Op) -> tuple[list[list[str]], list[str]] | None:
    """The words of an einsum's operands and result, unless it is implicit or takes a diagonal."""
    inputs, arrow, output = op.args[0].replace(" ", "").replace("...", ".").partition("->")
    *operands, result = (
        ["..." if letter == "." else letter for letter in term]
        for term in (*inputs.split(","), output)
    )
    plain = arrow and all(len(set(term)) == len(term) for term in operands)
    return (operands, result) if plain else None


def _einsum(op: Op) -> Rule | None:
    terms = einsum_terms(op)
    return from_terms(op, terms[0], [terms[1]]) if terms else None


def _layer_norm(op: Op) -> Rule:
    normalized = ["_"] * len(op.args[1])
    tensor = ["...", *normalized]
    return from_terms(op, [tensor, normalized, normalized], [tensor] * 3)


def _attention(op: Op) -> Rule:
    # Keys and values serve `g` query heads each; a scale bound by the call comes last.
    mask = ["b (h g) _ _"] if op.args[3] else []
    operands = ", ".join(["b (h g) _ _", "b h _ _", "b h _ _", *mask, ""])
    return rule(op, f"{operands} -> b (h g) _ _, b (h g) _")


def _exchanged_heads(op: Op) -> Rule:
    """Of each `u` rounds of heads, each of `c` ranks of cp gets `g`."""
    (x, group), ranks = op.args, op.kwargs["ranks"]
    every, own = ((), ("u", "c", "g"), (), ()), ((), ("u", "g"), (), ())
    before, after = (every, own) if op.kind == "to_heads" else (own, every)
    sizes = {"u": min(x.shape[1], op.result.shape[1]) // group, "c": ranks, "g": group}
    return Rule((before,), (after,), sizes, whole=frozenset("cg"))


def _experts(op: Op) -> Rule:
    """Each expert's width is split as a dense MLP's is. `g` counts the halves of a gate."""
    wide = "(f g)" if op.kwargs.get("interleaved") else "(g f)"
    matrices = f"_ _ {wide}, _ f _" if op.kwargs.get("transposed") else f"_ {wide} _, _ _ f"
    return rule(op, f"t _, t _, t _, {matrices}, _ {wide} -> t _", whole="g")


def _function(op: Op) -> Rule | None:
    """A custom autograd.Function splits freely if it is pointwise in both directions."""
    inner = [other for region in op.regions for other in region.ops]
    shapes = {value.shape for other in inner for value in other.results}
    same_shape = shapes <= {value.shape for value in op.results} and len(shapes) == 1
    free = all(_maker(other.kind) is pointwise and other.kind != "expand" for other in inner)
    return pointwise(op) if same_shape and free else None


_POINTWISE = """
    to detach expand where masked_fill native_dropout gelu silu mish relu6 leaky_relu elu selu celu
    hardtanh hardswish hardsigmoid softplus log_sigmoid threshold rsub clip maximum minimum
    zeros_like ones_like full_like rand_like randn_like bernoulli floor_divide
    empty_like softshrink hardshrink special_expit watch __and__ __or__ __xor__
"""
_ALONG_SECOND_ARGUMENT = """
    softmax log_softmax _safe_softmax cumsum cumprod logcumsumexp select unbind flip gather scatter
    scatter_add amax amin argmax argmin logsumexp prod any all var std var_mean std_mean
    sort argsort cummax cummin
"""

SHARDING_RULES: dict[str, MakeRule] = {
    **dict.fromkeys(_POINTWISE.split(), pointwise),
    **dict.fromkeys(_ALONG_SECOND_ARGUMENT.split(), along(1)),
    **dict.fromkeys(["linalg_vector_norm", "norm", "roll", "topk", "diff"], along(2)),
    **dict.fromkeys(["slice_scatter", "select_scatter"], along(2)),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["sum", "mean"], _sum),
    **dict.fromkeys(["transpose", "permute"], _permute),
    **dict.fromkeys(["reshape", "unsqueeze"], _reshape),
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    **dict.fromkeys(["tril", "triu"], spec("... _ _ -> ... _ _")),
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
    "conv1d": _convolution,
    "linear": _linear,
    "matmul": _matmul,
    "einsum": _einsum,
    "lookup": spec("v d, ... -> ... d", contiguous="v"),
    "native_layer_norm": _layer_norm,
    "rms_normalize": spec("... _ -> ... _, ... _"),
    "rotary": spec("... _, ... _, ... _ -> ... _"),
    **dict.fromkeys(["attention", "ring_attention"], _attention),
    **dict.fromkeys(["to_heads", "to_positions"], _exchanged_heads),
    "gather_positions": along(1),
    "experts": _experts,
    "count_choices": spec("(b s) _, b s -> b _"),
    "balanced": spec("(b s) _, (b s) _, b _, b s -> (b s) _"),
    "function": _function,
    "cross_entropy": spec("_ _ v, _ _ -> , _ _ v", contiguous="v"),
}
