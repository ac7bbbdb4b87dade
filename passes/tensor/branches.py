"""Low-rank branches beside a layer, which follow the layer's split instead of starting one.

Paired with each other, a branch's two linears would split its few features, and gather and reduce
whole activations. Following the layer, they also share its collective and need none of their own.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.types import COPY, REPLICATE, Placement, Shard


@dataclass(frozen=True)
class Branch:
    """`layer(x) + B(A(x))`, in which `A` makes few features."""

    layer: tuple[Op, ...]
    """Its product, and what follows that, such as a bias."""
    low_rank: tuple[Op, ...]
    """From `A` to `B`, with any cast or constant factor."""
    add: Op

    @property
    def linears(self) -> list[Op]:
        return [op for op in self.low_rank if op.kind == "linear"]


def low_rank_branches(body: Region) -> Iterator[Branch]:
    producers = body.producers()
    for op in (op for op in body.ops if op.kind == "add" and len(op.operands) == 2):
        for own, other in (op.operands, op.operands[::-1]):
            up = _from_product(own, producers, ("to", "mul"))
            down = up and _from_product(up[0].args[0], producers, ("to", "mul"))
            layer = _from_product(other, producers, ("add", "reshape", "to"))
            is_pair = down and down[0].kind == up[0].kind == "linear"
            if is_pair and layer and _read_one_value(down[0], layer[0], producers):
                yield Branch(layer, (*down, *up), op)


def _from_product(
    value: Value, producers: Mapping[Value, Op], through: tuple[str, ...]
) -> tuple[Op, ...]:
    """A product and the operators of these kinds that make `value` of it, or nothing."""
    *later, source = _sources(value, producers, through)
    op = producers.get(source)
    if not op or op.kind not in ("linear", "matmul"):
        return ()
    return op, *(producers[each] for each in reversed(later))


def _read_one_value(first: Op, second: Op, producers: Mapping[Value, Op]) -> bool:
    """But for its shape, its dtype or dropout."""
    before = ("reshape", "to", "native_dropout")
    return not set(_sources(first.args[0], producers, before)).isdisjoint(
        _sources(second.args[0], producers, before)
    )


def _sources(
    value: Value, producers: Mapping[Value, Op], through: tuple[str, ...]
) -> Iterator[Value]:
    """The value, and those before it along the first operands of these operators."""
    yield value
    while (op := producers.get(value)) and op.kind in through and op.operands:
        yield (value := op.operands[0])


@dataclass
class Sharing:
    """The branches that share their layer's collective, given the splits of a block.

    Each rank then runs a whole branch on what it has. Its unsplit matrix is a copy, whose
    gradient is summed once in a step.
    """

    local: set[Op] = field(default_factory=set)
    """The operators that are not split, and yet owe no collective to one another."""
    summed: dict[Op, Branch] = field(default_factory=dict)
    """By their `add`, the branches that join their layer's partial sum before it is reduced."""


Needs = Callable[[Op], list[Placement]]
"""What an operator needs of each operand, as the splits stand."""


def find_sharing(body: Region, needs: Needs) -> Sharing:
    sharing, users = Sharing(), body.users()

    def is_private(ops: tuple[Op, ...]) -> bool:
        return all(len(users[op.result]) == 1 and op.result not in body.outputs for op in ops)

    for branch in low_rank_branches(body):
        down, *between, up = branch.low_rank
        is_simple = up.kind == "linear" and all(len(op.operands) == 1 for op in between)
        if not (is_simple and is_private(branch.low_rank)):
            continue
        is_first = sharing.summed.keys().isdisjoint(branch.layer)
        if _follows_columns(branch, needs):
            sharing.local |= {down, *between}
        elif is_first and is_private(branch.layer) and _follows_rows(branch, needs):
            sharing.local |= {*between, up}
            sharing.summed[branch.add] = branch
    return sharing


def _follows_columns(branch: Branch, needs: Needs) -> bool:
    """`A` can read the layer's own copy of the input, so one sum serves both gradients.

    Not so after dropout, or if `A` runs on a rank's positions: its few features are then the
    cheapest thing to send.
    """
    product, (down, *_, up) = branch.layer[0], branch.low_rank
    return (
        down.args[0] is product.args[0]
        and needs(product)[0] is needs(up)[0] is COPY
        and set(needs(down)) == {REPLICATE}
    )


def _follows_rows(branch: Branch, needs: Needs) -> bool:
    """`B` is linear, so it can take `A`'s partial sum, and the result can join the layer's."""
    product, (down, *_, up) = branch.layer[0], branch.low_rank
    values = [op.result for op in (*branch.layer, up, branch.add)]
    return (
        all(_sums_features(op, needs) for op in (product, down))
        and not isinstance(needs(up)[1], Shard)
        and not branch.add.kwargs
        and len({(each.type.numel, each.shape[-1], each.dtype) for each in values}) == 1
        and branch.layer[-1].result.shape == up.result.shape
    )


def _sums_features(product: Op, needs: Needs) -> bool:
    need = needs(product)[0]
    return isinstance(need, Shard) and need.dim == product.args[0].ndim - 1
