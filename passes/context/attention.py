"""The three ways in which a rank's queries meet the keys of all ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shardwright.ir.footprint.attention import kernel
from shardwright.ir.graph import DEVICE, Graph, Op, Value, map_values
from shardwright.ir.strategy import Mesh
from shardwright.passes.context.parts import Parts
from shardwright.passes.context.rules import along

_WAYS = {
    "to_heads": "trades positions for heads",
    "ring_attention": "passes keys and values round a ring",
    "gather_positions": "gathers keys and values",
}


def describe_ways(graph: Graph) -> str:
    kinds = {op.kind for block in graph.blocks.values() for op in block.forward.ops}
    ways = " or ".join(text for kind, text in _WAYS.items() if kind in kinds)
    return f"attention {ways}" if ways else "no operator needs those of the others"


def attend(parts: Parts, op: Op, mesh: Mesh) -> Sequence[Value]:
    """The result of a fused attention at this rank's positions.

    Under an all-to-all each rank would need the whole of a mask. A ring needs kernels that give
    their log-sum-exp, which the plain one does not.
    """
    q, k, _, mask = op.args
    op = replace(op, kwargs=map_values(dict(op.kwargs), parts.whole))  # A call may bind the scale.
    if mask is None and k.shape[1] % (mesh.size("tp") * parts.ranks) == 0:
        return [_over_heads(parts, op)]
    is_fused = "plain" not in (kernel(op, "cpu"), kernel(op, "cuda"))
    if mask is None and is_fused and (q.shape[2] == k.shape[2] or not op.kwargs["causal"]):
        return parts.across("ring_attention", *_own(parts, op.args[:3]), None, **op.kwargs)
    return _over_gathered_keys(parts, op)


def _over_heads(parts: Parts, op: Op) -> Value:
    """Query heads go to the rank that gets their key head."""
    group = op.args[0].shape[1] // op.args[1].shape[1]
    heads: list[Value] = []
    for x, size, name in zip(_own(parts, op.args[:3]), (group, 1, 1), "qkv", strict=True):
        heads += parts.across("to_heads", x, size)
        heads[-1].name = f"{name}_heads"
    mixed, _ = _attention(parts, op, *heads, None)
    mixed.name = "mixed_heads"
    return parts.across("to_positions", mixed, group)[0]


def _over_gathered_keys(parts: Parts, op: Op) -> Sequence[Value]:
    """The kernels' causal diagonal does not fit a rank's rows, so that joins the mask."""
    b, (q, k, v, mask) = parts.b, op.args
    if mask is not None:
        mask = parts.part(mask, along(mask, 2) if mask.shape[2] > 1 else None)
    if op.kwargs["causal"]:
        rows = b("reshape", parts.positions(q.shape[2]), (1, 1, -1, 1))
        future = b("gt", b("arange", k.shape[2], device=DEVICE), rows)
        mask = b("where", future, -math.inf, mask or b("zeros", (), dtype=q.dtype, device=DEVICE))
        future.name, mask.name = "future", "attention_bias"
    op = replace(op, kwargs={**op.kwargs, "causal": False})
    return _attention(parts, op, *_own(parts, [q]), parts.whole(k), parts.whole(v), mask)


def _own(parts: Parts, values: Sequence[Value]) -> list[Value]:
    return [parts.part(x, along(x, 2)) for x in values]


def _attention(parts: Parts, op: Op, *args: Value | None) -> Sequence[Value]:
    """`op` on other tensors, with its own random stream."""
    results = parts.b.emit(op.kind, *args, **op.kwargs)
    parts.b.ops[-1] = replace(parts.b.ops[-1], stream=op.stream)
    results[1].name = op.results[1].name
    return results
