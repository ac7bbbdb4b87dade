"""What one rank runs for a split operator, where that is not the same call on smaller tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.types import LOCAL, PARTIAL, REPLICATE, Shard, TensorType, Tiling


@dataclass(frozen=True)
class Site:
    """A split operator, on its rank-local operands, and the types that its results must have."""

    op: Op
    types: tuple[TensorType, ...]
    axis: str
    ranks: int

    @property
    def is_partial(self) -> bool:
        return self.types[0].placement(self.axis) is PARTIAL


def run_locally(b: Builder, site: Site) -> Sequence[Value]:
    return LOCAL_FORMS.get(site.op.kind, _unchanged)(b, site)


def _typed(site: Site, results: Sequence[Value]) -> Sequence[Value]:
    for result, type in zip(results, site.types, strict=True):
        result.type = replace(result.type, placements=type.placements)
        assert result.type == type, f"{site.op.kind} gives {result.type}, not {type}"
    return results


def _unchanged(b: Builder, site: Site) -> Sequence[Value]:
    return b.append(replace(site.op, results=tuple(map(Value, site.types))))


def _with_shape(b: Builder, site: Site) -> Sequence[Value]:
    return _typed(site, b.emit(site.op.kind, site.op.args[0], site.types[0].shape))


def _split(b: Builder, site: Site) -> Sequence[Value]:
    x, _, dim = site.op.args
    sizes = tuple(type.shape[dim] for type in site.types)
    return _typed(site, b.emit("split_with_sizes", x, sizes, dim))


def _slice(b: Builder, site: Site) -> Sequence[Value]:
    x, dim, start, end, step = site.op.args
    return _typed(site, b.emit("slice", x, dim, start, min(end, x.shape[dim]), step))


def _repeat_interleave(b: Builder, site: Site) -> Sequence[Value]:
    return _typed(site, b.emit("repeat_interleave", *site.op.args))  # drops `output_size`


def _mean(b: Builder, site: Site) -> Sequence[Value]:
    if not site.is_partial:
        return _unchanged(b, site)
    op = site.op
    count = math.prod(op.args[0].type.global_shape) // op.result.type.numel
    return _typed(site, b.emit("div", b("sum", *op.args, **op.kwargs), count))


def _lookup(b: Builder, site: Site) -> Sequence[Value]:
    if not site.is_partial:
        return _unchanged(b, site)
    return _typed(site, b.emit("lookup", *site.op.args, axis=site.axis))


def _cross_entropy(b: Builder, site: Site) -> Sequence[Value]:
    """Ranks exchange two numbers for each token, so that none ever holds whole logits."""
    (logits, targets), axis = site.op.args, site.axis
    stats, log_probs = b.emit("shard_cross_entropy", logits, targets, axis=axis)
    stats.type = stats.type.placed(axis, Shard(0, Tiling(site.ranks, (1,))))
    log_probs.type = log_probs.type.placed(axis, LOCAL)
    stats.name = "token_stats"
    return b(
        "merge_cross_entropy", b.convert(stats, axis, REPLICATE, site.ranks), targets
    ), log_probs


def _function(b: Builder, site: Site) -> Sequence[Value]:
    """The regions are pointwise, so they only need their shapes inferred again."""
    op = site.op
    tensors = [*(value.type for value in op.operands), *site.types]
    gradients = site.types[: op.kwargs["outputs"]]
    forward, backward = op.regions
    regions = (
        _resized(forward, tensors[: len(op.operands)]),
        _resized(backward, [*tensors, *gradients]),
    )
    return b.append(replace(op, results=tuple(map(Value, site.types)), regions=regions))


def _resized(region: Region, types: Sequence[TensorType]) -> Region:
    inputs = [
        Value(TensorType(t.shape, t.dtype), v.name)
        for t, v in zip(types, region.inputs, strict=True)
    ]
    b = Builder()
    return b.region(inputs, b.inline(region, inputs))


LOCAL_FORMS: dict[str, Callable[[Builder, Site], Sequence[Value]]] = {
    "reshape": _with_shape,
    "expand": _with_shape,
    "split_with_sizes": _split,
    "slice": _slice,
    "repeat_interleave": _repeat_interleave,
    "mean": _mean,
    "lookup": _lookup,
    "cross_entropy": _cross_entropy,
    "function": _function,
}


def padding_value(op: Op) -> float:
    """What padding must hold so that it adds nothing to the operator's sum."""
    return torch.finfo(op.operands[0].dtype).min if op.kind == "cross_entropy" else 0.0
