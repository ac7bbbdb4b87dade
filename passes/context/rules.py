"""How an operator divides by position, and the error where it does not."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Value
from shardwright.ir.types import Shard, Tiling
from shardwright.passes.errors import source_of
from shardwright.passes.tensor.factors import Rule, from_terms, rule
from shardwright.passes.tensor.user_rules import find_rule

FILLED = frozenset({"zeros", "ones", "full"})
"""Their first argument is a shape, and every element is the same."""
SUMS = frozenset({"cross_entropy", "count_choices"})
"""Their first result is a sum over positions, of which a rank then has a part."""


@dataclass(frozen=True)
class Division:
    """Where the positions lie in an operator's tensors. None is one that is needed whole."""

    operands: tuple[Shard | None, ...]
    results: tuple[Shard | None, ...]


def along(value: Value, dim: int) -> Shard:
    """The positions have this dimension to themselves. A unit of the tiling is one position."""
    return Shard(dim, Tiling(value.shape[dim], (1,)))


def divide(op: Op, value: Value, shard: Shard, user_rules: Mapping[str, str]) -> Division | None:
    """From the positions of one of its tensors. None unless each position has its own results."""
    if (found := position_rule(op, user_rules)) is None:
        return None
    layouts = dict(zip((*op.operands, *op.results), (*found.operands, *found.results), strict=True))
    split = found.split(layouts[value], shard)
    if split is None or any(len(found.siblings(factor)) > 1 for factor in split):
        return None
    operands, results = (
        tuple(found.shard(layout, split) for layout in side)
        for side in (found.operands, found.results)
    )
    return Division(operands, results) if all(results[op.kind in SUMS :]) else None


def position_rule(op: Op, user_rules: Mapping[str, str]) -> Rule | None:
    """Tensor parallelism has no use for these three splits."""
    if op.kind in FILLED:
        return from_terms(op, [], [["..."]])
    if op.kind == "cross_entropy":
        return rule(op, "b s _, b s -> , b s _")
    if op.kind == "index" and None not in op.args[1] and not _selects(op):
        table, *indices = op.operands
        row = [f"d{dim}" for dim in range(len(indices), table.ndim)]
        terms = [[*["_"] * len(indices), *row], *[["..."]] * len(indices)]
        return from_terms(op, terms, [["...", *row]])
    return find_rule(op, user_rules)


def _selects(index: Op) -> bool:
    return any(value.dtype.itemsize == 1 for value in index.operands[1:])


def refusal(op: Op, reason: str, help: str = "set parallel.cp=1") -> UserError:
    return UserError(
        f"the sequence cannot be split over cp: `{op.kind}` {reason}",
        at=source_of(op),
        key="parallel.cp",
        note="a rank has only some positions, and they may meet the others only in attention",
        help=help,
    )
