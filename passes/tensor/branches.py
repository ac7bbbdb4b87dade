"""Low-rank branches beside a layer, which follow the layer's split instead of starting one."""

from collections.abc import Iterator, Mapping

from shardwright.ir.graph import Op, Region, Value


def low_rank_branches(body: Region) -> set[Op]:
    """The linears `A` and `B` of each `layer(x) + B(A(x))` in which `A` makes few features.

    Paired with each other, they would split those few, and gather and reduce whole activations.
    """
    producers = body.producers()
    found: set[Op] = set()
    for op in (op for op in body.ops if op.kind == "add" and len(op.operands) == 2):
        for own, other in (op.operands, op.operands[::-1]):
            up = _linear_behind(own, producers)
            down = up and _linear_behind(up.args[0], producers)
            if up and down and _feeds(down.args[0], other, producers):
                found |= {down, up}
    return found


def _linear_behind(value: Value, producers: Mapping[Value, Op]) -> Op | None:
    """The linear whose result this is, but for a cast or a constant factor."""
    *_, source = _sources(value, producers, ("to", "mul"))
    op = producers.get(source)
    return op if op and op.kind == "linear" else None


def _feeds(x: Value, result: Value, producers: Mapping[Value, Op]) -> bool:
    """Whether `result` is one product of `x`, or of what `x` was before dropout."""
    *_, product = _sources(result, producers, ("add", "reshape", "to"))
    op = producers.get(product)
    if not op or op.kind not in ("linear", "matmul"):
        return False
    before = ("reshape", "to", "native_dropout")
    return not set(_sources(x, producers, before)).isdisjoint(
        _sources(op.args[0], producers, before)
    )


def _sources(
    value: Value, producers: Mapping[Value, Op], through: tuple[str, ...]
) -> Iterator[Value]:
    """The value, and those before it along the first operands of these operators."""
    yield value
    while (op := producers.get(value)) and op.kind in through and op.operands:
        yield (value := op.operands[0])
