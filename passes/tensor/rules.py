"""One sharding rule for each operator. An operator without one runs whole on every rank."""

from shardwright.ir import aten, operators
from shardwright.ir.graph import Op
from shardwright.passes.tensor.factors import Rule, from_terms, rule
from shardwright.passes.tensor.moving_rules import MOVING_RULES
from shardwright.passes.tensor.rule_makers import (
    MakeRule,
    along,
    dimension_words,
    dims_in,
    pointwise,
    spec,
)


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


def _extreme(op: Op) -> Rule | None:
    return pointwise(op) if len(op.operands) == 2 else along(1)(op)


def _sum(op: Op) -> Rule:
    x = op.args[0]
    summed = dims_in(op.args[1] if len(op.args) > 1 else None, x.ndim)
    words = dimension_words(x.ndim, summed)
    kept = words if op.result.ndim == x.ndim else [word for word in words if word != "_"]
    return from_terms(op, [dimension_words(x.ndim)], [kept])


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
    **MOVING_RULES,
    **dict.fromkeys(_POINTWISE.split(), pointwise),
    **dict.fromkeys(_ALONG_SECOND_ARGUMENT.split(), along(1)),
    **dict.fromkeys(["linalg_vector_norm", "norm", "roll", "topk", "diff"], along(2)),
    **dict.fromkeys(["slice_scatter", "select_scatter"], along(2)),
    **dict.fromkeys(["max", "min"], _extreme),
    **dict.fromkeys(["sum", "mean"], _sum),
    **dict.fromkeys(["tril", "triu"], spec("... _ _ -> ... _ _")),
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
