"""Slices that divide one tensor become a single split.

A fused projection then shows its segments in one operator, and the backward joins the pieces'
gradients instead of adding up zero-filled tensors.
"""

from collections import defaultdict
from itertools import pairwise

from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.graph import Op, Region, Value
from shardwright.passes.canonicalize.spellings import reshape


def merge_pieces(region: Region) -> Region:
    families: dict[tuple[str, Value, int], list[Op]] = defaultdict(list)
    for op in region.ops:
        if op.kind == "select" or (op.kind == "slice" and op.args[4] == 1):
            families[op.kind, op.args[0], op.args[1]].append(op)
    family_of = {
        op.result: family
        for (_, whole, dim), family in families.items()
        if _covers(family, whole.shape[dim])
        for op in family
    }
    merged: dict[Value, Value] = {}

    def merge(b: Builder, op: Op) -> Value | None:
        if not op.results or op.results[0] not in family_of:
            return None
        if op.result not in merged:
            family, (whole, dim) = family_of[op.result], op.args[:2]
            spans = sorted(set(map(_span, family)))
            if op.kind == "select":
                pieces = b.emit("unbind", whole, dim)
            else:
                pieces = b.emit("split_with_sizes", whole, tuple(z - a for a, z in spans), dim)
            merged.update({other.result: pieces[spans.index(_span(other))] for other in family})
        return merged[op.result]

    return prune(rewrite(rewrite(region, merge), _split_before_reshape))


def _split_before_reshape(b: Builder, op: Op) -> list[Value] | None:
    """Take a lone head, as multi-query attention has, out of a projection while that is flat.

    Ranks can share the head's features, but not a dimension of one element.
    """
    if op.kind != "split_with_sizes" or not (unflatten := b.made_by(op.args[0], "reshape")):
        return None
    (heads, sizes, dim), flat = op.args, unflatten.args[0]
    if heads.shape[:dim] != flat.shape[:-1] or not min(sizes) == 1 < max(sizes):
        return None
    width = flat.shape[-1] // heads.shape[dim]
    pieces = b.emit("split_with_sizes", flat, tuple(size * width for size in sizes), dim)
    return [reshape(b, piece, old.shape) for piece, old in zip(pieces, op.results, strict=True)]


def _span(op: Op) -> tuple[int, int]:
    start = op.args[2]
    return start, start + 1 if op.kind == "select" else op.args[3]


def _covers(family: list[Op], size: int) -> bool:
    spans = sorted(set(map(_span, family)))
    touching = all(left[1] == right[0] for left, right in pairwise(spans))
    return len(spans) > 1 and touching and spans[0][0] == 0 and spans[-1][1] == size
