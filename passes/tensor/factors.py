"""Sharding rules: how the dimensions of an operator's tensors are made of shared factors.

Splitting a factor splits every dimension that has it. An operand without the factor is needed
whole on each rank, and a result without it is a partial sum.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardwright.ir.graph import Op, Value
from shardwright.ir.types import Shard, Tiling


@dataclass(frozen=True)
class Pieces:
    """A dimension that is its factors laid end to end. They are split together or not at all."""

    factors: tuple[str, ...]


Dim = tuple[str, ...] | Pieces
"""A product of factors, the slowest first, or their concatenation."""
Layout = tuple[Dim, ...]
Split = Mapping[str, Tiling]
"""One way to divide an operator among ranks: a tiling for a factor, or for each piece."""


@dataclass(frozen=True)
class Rule:
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    sizes: Mapping[str, int]
    whole: frozenset[str] = frozenset()
    """Factors that cannot be split."""
    contiguous: frozenset[str] = frozenset()
    """Factors that are indexed by value, so that a rank's part must be one range."""

    def shard(self, layout: Layout, split: Split) -> Shard | None:
        """What a split makes of one of the operator's tensors; None if it lacks the factor."""
        for index, dim in enumerate(layout):
            if isinstance(dim, Pieces):
                if dim.factors[0] in split:
                    return Shard(index, _join([split[factor] for factor in dim.factors]))
                continue
            for position, factor in enumerate(dim):
                if factor in split:
                    outer, inner = self._around(dim, position)
                    tiling = split[factor]
                    widths = tuple(width * inner for width in tiling.widths)
                    return Shard(index, Tiling(tiling.units, widths, tiling.repeats * outer))
        return None

    def split(self, layout: Layout, shard: Shard) -> Split | None:
        """The split under which a tensor is this shard. It may name only one of some pieces."""
        dim, tiling = layout[shard.dim], shard.tiling
        if isinstance(dim, Pieces):
            parts = _divide(tiling, [self.sizes[factor] for factor in dim.factors])
            return dict(zip(dim.factors, parts, strict=True)) if parts else None
        for position, factor in enumerate(dim):
            outer, inner = self._around(dim, position)
            if tiling.repeats % outer == 0 and all(width % inner == 0 for width in tiling.widths):
                widths = tuple(width // inner for width in tiling.widths)
                found = Tiling(tiling.units, widths, tiling.repeats // outer)
                return {factor: found} if self.allows(factor, found) else None
        return None

    def allows(self, factor: str, tiling: Tiling) -> bool:
        one_range = tiling.repeats == len(tiling.widths) == 1
        return factor not in self.whole and (one_range or factor not in self.contiguous)

    def siblings(self, factor: str) -> tuple[str, ...]:
        """The factors that must be split along with this one, itself included."""
        dims = (dim for layout in (*self.operands, *self.results) for dim in layout)
        pieces = (dim.factors for dim in dims if isinstance(dim, Pieces))
        return next((factors for factors in pieces if factor in factors), (factor,))

    def _around(self, dim: tuple[str, ...], position: int) -> tuple[int, int]:
        sizes = [self.sizes[factor] for factor in dim]
        return math.prod(sizes[:position]), math.prod(sizes[position + 1 :])


def factors_of(layout: Layout) -> list[str]:
    return [
        factor for dim in layout for factor in (dim.factors if isinstance(dim, Pieces) else dim)
    ]


def _from_segments(units: int, widths: Sequence[int]) -> Tiling:
    """The one spelling of a tiling, so that equal layouts compare equal."""
    count = len(widths)
    period = next(
        p
        for p in range(1, count + 1)
        if count % p == 0 and list(widths) == [*widths[:p]] * (count // p)
    )
    return Tiling(units, tuple(widths[:period]), count // period)


def _join(parts: Sequence[Tiling]) -> Tiling:
    return _from_segments(parts[0].units, [w for part in parts for w in part.widths * part.repeats])


def _divide(tiling: Tiling, sizes: Sequence[int]) -> list[Tiling] | None:
    """A tiling for each piece, unless a piece ends inside a segment."""
    segments = iter(tiling.widths * tiling.repeats)
    parts = []
    for size in sizes:
        widths: list[int] = []
        while size > 0:
            widths.append(next(segments))
            size -= widths[-1] * tiling.units
        if size or not widths:
            return None
        parts.append(_from_segments(tiling.units, widths))
    return parts


def rule(op: Op, spec: str, *, whole: str = "", contiguous: str = "") -> Rule:
    """A rule from an einsum-like spec, such as `"... i, o i -> ... o"`.

    `...` is the broadcast leading dimensions, `(h g)` a product, and `_` a dimension that is never
    split. Terms beyond the operator's tensors are ignored, for optional operands.
    """
    before, after = ([_terms(term) for term in side.split(",")] for side in spec.split("->"))
    return from_terms(op, before, after, whole=whole.split(), contiguous=contiguous.split())


def _terms(term: str) -> list[str]:
    return [word.strip("()") for word in re.findall(r"\([^)]*\)|\S+", term)]


def from_terms(
    op: Op,
    operands: Sequence[Sequence[str]],
    results: Sequence[Sequence[str]],
    *,
    whole: Iterable[str] = (),
    contiguous: Iterable[str] = (),
) -> Rule:
    """As `rule`, from one word for each dimension."""
    tensors = [*zip(op.operands, operands, strict=False), *zip(op.results, results, strict=False)]
    named = [(value, _expand(words, value)) for value, words in tensors]
    sizes: dict[str, int] = {}
    for value, dims in named:
        for size, dim in zip(value.shape, dims, strict=True):
            if len(dim) == 1:
                sizes[dim[0]] = max(size, sizes.get(dim[0], 0))
    for value, dims in named:
        for size, dim in zip(value.shape, dims, strict=True):
            if unknown := [factor for factor in dim if factor not in sizes]:
                (factor,) = unknown
                sizes[factor] = size // math.prod(sizes.get(other, 1) for other in dim)
    # A dimension of one element is broadcast, and so has no factor.
    layouts = tuple(
        tuple(() if size == 1 else dim for size, dim in zip(value.shape, dims, strict=True))
        for value, dims in named
    )
    count = len(op.operands)
    return Rule(layouts[:count], layouts[count:], sizes, frozenset(whole), frozenset(contiguous))


def _expand(words: Sequence[str], value: Value) -> list[tuple[str, ...]]:
    dims: list[tuple[str, ...]] = []
    for word in words:
        if word == "...":
            dims += [(f"...{n}",) for n in range(value.ndim - len(words) + 1, 0, -1)]
        else:
            dims.append(() if word == "_" else tuple(word.split()))
    return dims
