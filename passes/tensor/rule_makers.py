"""The common forms of a sharding rule."""

from collections.abc import Callable, Iterable

from shardwright.ir.graph import Op
from shardwright.passes.tensor.factors import Rule, from_terms, rule

MakeRule = Callable[[Op], Rule | None]


def spec(text: str, **options: str) -> MakeRule:
    return lambda op: rule(op, text, **options)


def pointwise(op: Op) -> Rule:
    return from_terms(op, [["..."]] * len(op.operands), [["..."]] * len(op.results))


def dimension_words(ndim: int, hidden: Iterable[int] = ()) -> list[str]:
    dims = {dim % max(ndim, 1) for dim in hidden}
    return ["_" if dim in dims else f"d{dim}" for dim in range(ndim)]


def dims_in(arg: int | tuple[int, ...] | None, ndim: int) -> list[int]:
    if isinstance(arg, int):
        return [arg % max(ndim, 1)]
    return [dim % max(ndim, 1) for dim in arg] if arg else list(range(ndim))


def working_along(op: Op, dims: Iterable[int]) -> Rule | None:
    """For an operator that works along `dims` and treats each index of the others alike."""
    x = op.operands[0]
    words = dimension_words(x.ndim, dims)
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
        return working_along(op, dims_in(arg, op.operands[0].ndim))

    return make
