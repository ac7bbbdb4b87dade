"""Linears that read the same value become one, whose result is split.

The backward then has one product for the input's gradient and one for the weights'.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from shardwright.ir.extents import ALIGNMENT
from shardwright.ir.graph import Op, Value
from shardwright.ir.joined import factored, joined_type
from shardwright.ir.types import PARTIAL, Placement, Shard
from shardwright.passes.fuse.site import Site, common_origin


def join_siblings(site: Site) -> None:
    reads = Counter(op.args[0] for op in site.region.ops if op.kind == "weight")
    families: dict[Hashable, list[Op]] = defaultdict(list)
    for op in site.region.ops:
        if op.kind == "linear" and (family := _family(site, op, reads)):
            families[family].append(op)
    for first, *others in families.values():
        if others:
            site.replace(first, *_joined(site, [first, *others]))
            for op in others:
                site.replace(op)


def _family(site: Site, linear: Op, reads: Counter[str]) -> Hashable:
    """Equal for linears that can be one. None for a linear that stays apart."""
    x, *parameters = linear.operands
    if linear.kwargs.get("transposed"):  # Its rows would have to interleave with its siblings'.
        return None
    kinds = []
    for value in parameters:
        weight = site.source(value, "weight")
        if not (weight and site.reader(value, "linear")) or reads[weight.args[0]] > 1:
            return None
        leaves_a_gap = value.type.numel % ALIGNMENT or not value.type.numel
        if leaves_a_gap or weight.args[0] not in site.kinds:
            return None
        kinds.append((site.kinds[weight.args[0]], value.dtype, _spread(value, 0)))
    if any(where is PARTIAL for _, where in linear.result.type.placements):
        return None
    return x, tuple(kinds), _spread(linear.result, x.ndim - 1), site.enclosure(linear)


def _spread(value: Value, dim: int) -> Hashable:
    """A value's placements, apart from how wide its units along `dim` are."""

    def without_widths(where: Placement) -> Hashable:
        if isinstance(where, Shard) and where.dim == dim:
            # No tiling describes repeated rows of segments one after the other.
            return where.tiling.units if where.tiling.repeats == 1 else value
        return where

    return tuple((axis, without_widths(where)) for axis, where in value.type.placements)


def _joined(site: Site, linears: Sequence[Op]) -> list[Op]:
    origin = common_origin(*linears)
    weights = []
    for values in zip(*(op.operands[1:] for op in linears), strict=True):
        keys = tuple(op.args[0] for value in values if (op := site.source(value, "weight")))
        whole = Value(joined_type([value.type for value in values]), values[0].name)
        weights.append(Op("weight", (keys,), {}, (whole,), origin))

    pieces = tuple(op.result for op in linears)
    x, last = linears[0].args[0], pieces[0].ndim - 1
    product = Value(joined_type([piece.type for piece in pieces], last), _name(weights[0].args[0]))
    weight, bias = weights[0].result, weights[1].result if weights[1:] else None
    sizes = tuple(piece.shape[last] for piece in pieces)
    return [
        *weights,
        Op("linear", (x, weight, bias), {}, (product,), origin),
        Op("split_with_sizes", (product, sizes, last), {}, pieces, origin),
    ]


def _name(keys: Sequence[str]) -> str:
    """`qkv` or `gate_up`, from the names of the weights."""
    _, words, _ = factored(keys)
    if not all(word.isidentifier() for word in words) or len("".join(words)) > 16:
        return "projections"
    return ("" if all(len(word) == 1 for word in words) else "_").join(words)
