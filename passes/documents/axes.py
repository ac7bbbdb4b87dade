"""Where the samples and the positions lie in each tensor that depends on the tokens.

An operator treats positions alike if it could be split between any two of them, so the sharding
rules are the proof.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Value
from shardwright.ir.types import Shard, Tiling
from shardwright.passes.errors import source_of
from shardwright.passes.tensor.factors import Layout, Rule, Split, from_terms
from shardwright.passes.tensor.user_rules import find_rule

_KEEP_ZEROS = frozenset(
    {"reshape", "unsqueeze", "transpose", "permute", "expand", "to", "detach", "native_dropout"}
    | {"split_with_sizes", "unbind", "slice", "select", "neg", "div", "watch"}
)
"""A zero in their first operand is a zero in their result."""
_SUMS = frozenset({"matmul", "einsum", "sum"})


@dataclass(frozen=True)
class Axes:
    """Each is a shard with one unit for each index, so it may share a dimension with others."""

    sample: Shard | None
    """None if the micro-batch has only one."""
    positions: tuple[Shard, ...]
    """One, or two in attention's scores."""
    is_masked: bool = False
    """Whether the tensor is zero wherever its two positions lie in different documents."""

    @classmethod
    def plain(cls, shape: tuple[int, ...], *positions: int) -> "Axes":
        """The samples in the first dimension, and the positions in those named."""
        sample, *along = (Shard(dim, Tiling(shape[dim], (1,))) for dim in (0, *positions))
        return cls(sample if shape[0] > 1 else None, tuple(along))

    @property
    def shards(self) -> tuple[Shard, ...]:
        return (*self.positions, self.sample) if self.sample else self.positions

    def shifted(self, dims: int) -> "Axes":
        """In a tensor with so many more leading dimensions."""
        sample = self.sample and replace(self.sample, dim=self.sample.dim + dims)
        return Axes(sample, tuple(replace(each, dim=each.dim + dims) for each in self.positions))


def follow(
    op: Op, known: Mapping[Value, Axes], user_rules: Mapping[str, str]
) -> tuple[list[Axes], list[Axes]]:
    """The axes that an operator gives each of its operands, and those of its results."""
    rule = _index_rule(op) or find_rule(op, user_rules)
    if rule is None:
        raise refusal(op, "is not known to treat each position alike")
    samples: list[Split] = []
    positions: list[Split] = []

    def note(found: list[Split], split: Split | None, what: str) -> None:
        if split is None or any(len(rule.siblings(factor)) > 1 for factor in split):
            raise refusal(op, f"mixes {what}")
        if split not in found:
            found.append(split)

    for value, layout in zip(op.operands, rule.operands, strict=True):
        axes = known.get(value, Axes(None, ()))
        for shard in axes.positions:
            note(positions, rule.split(layout, shard), "positions")
        if axes.sample:
            note(samples, rule.split(layout, axes.sample), "samples")
    if len(samples) > 1:
        raise refusal(op, "mixes samples")

    def axes_in(layout: Layout) -> Axes:
        shards = (rule.shard(layout, split) for split in positions)
        sample = rule.shard(layout, samples[0]) if samples else None
        return Axes(sample, tuple(filter(None, shards)))

    operands, results = ([*map(axes_in, side)] for side in (rule.operands, rule.results))
    masked = [value in known and known[value].is_masked for value in op.operands]
    # A sum over one position of a masked pair stays within the other position's document.
    sums_a_document = op.kind in _SUMS and any(masked)
    for result in results:
        if len(positions) > 2 or len(result.positions) < len(positions) - sums_a_document:
            raise refusal(op, "mixes positions")
        if samples and not result.sample:
            raise refusal(op, "mixes samples")
    if _stays_masked(op, masked):
        results = [replace(axes, is_masked=len(axes.positions) == 2) for axes in results]
        if op.kind == "native_dropout":  # Its second result says which elements were kept.
            results[1] = replace(results[1], is_masked=False)
    return operands, results


def _stays_masked(op: Op, masked: list[bool]) -> bool:
    if op.kind in ("add", "sub"):
        return masked == [True, True]
    if op.kind == "mul" or op.kind in _SUMS:
        return any(masked)
    return op.kind in _KEEP_ZEROS and masked[0] and op.args[0] is op.operands[0]


def _index_rule(op: Op) -> Rule | None:
    """`table[ids]` is an embedding. Tensor parallelism has no use for a split of its ids."""
    if op.kind != "index" or len(op.args[1]) != 1:
        return None
    table, ids = op.operands
    row = [f"d{dim}" for dim in range(table.ndim - 1)]
    picks = [f"i{dim}" for dim in range(ids.ndim)]
    return from_terms(op, [["_", *row], picks], [[*picks, *row]])


def refusal(op: Op, reason: str) -> UserError:
    return UserError(
        f"documents cannot be masked from each other: `{op.kind}` {reason}",
        at=source_of(op),
        key="data.mask_documents",
        note="positions may meet only in attention: `scaled_dot_product_attention`, or a softmax "
        "over the scores of all pairs of positions",
        help="set data.mask_documents=false; with data.pack=false too, each sample holds one "
        "document",
    )
