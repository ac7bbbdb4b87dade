"""Open experts: one operator becomes a sort, two grouped products and a weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwright.ir.builder import Builder, rewrite
from shardwright.ir.experts import is_gated
from shardwright.ir.graph import Block, Graph, Op, Value
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import Shard
from shardwright.passes.base import Pass

_AXIS = "tp"


def has_experts(graph: Graph) -> bool:
    return any(op.kind == "experts" for block in graph.blocks.values() for op in block.ops())


@dataclass(frozen=True)
class OpenExperts(Pass[Graph, Graph]):
    """Until here each token is treated alike, which lets the sharding rules split the operator.

    From here on, each step has a gradient, a cost and a size of its own.
    """

    name = "open-experts"
    requires = frozenset({"tensor"})
    precedes = frozenset({"fuse", "backward"})

    def concerns(self, graph: Graph) -> bool:
        return has_experts(graph)

    def apply(self, graph: Graph) -> Graph:
        def opened(b: Builder, op: Op) -> Value | None:
            return _steps(b, op, graph.mesh) if op.kind == "experts" else None

        blocks = {
            name: Block(block.name, {"forward": rewrite(block.forward, opened)})
            for name, block in graph.blocks.items()
        }
        return replace(graph, blocks=blocks)


def _steps(b: Builder, op: Op, mesh: Mesh) -> Value:
    x, chosen, weights, up, down, up_bias = op.args
    options = {"transposed": True} if op.kwargs.get("transposed") else {}
    places, counts = b.emit("sort_by_expert", chosen, up.shape[0])
    rows = b("spread_rows", x, places)
    wide = b("grouped_linear", rows, up, counts, up_bias, **options)
    places.name, counts.name, rows.name, wide.name = "places", "counts", "rows", "up_rows"
    wide = _split_like(b, [wide], up, mesh)

    first = len(b.ops)
    (hidden,) = b.inline(op.regions[0], _halves(b, wide, op) if is_gated(op) else [wide])
    b.origin, hidden.name = op.origin, "activated"
    inner = [value for made in b.ops[first:] for value in made.results if value.ndim]
    hidden = _split_like(b, [*inner, hidden], down, mesh)

    rows = b("grouped_linear", hidden, down, counts, None, **options)
    result = b("combine_rows", rows, places, weights)
    rows.name, result.type = "down_rows", op.result.type
    return result


def _halves(b: Builder, wide: Value, op: Op) -> Sequence[Value]:
    """No operator here, or in its gradient, names the number of rows."""
    half = wide.shape[1] // 2
    if op.kwargs.get("interleaved"):
        halves = b.emit("unbind", b("unflatten", wide, 1, (half, 2)), 2)
    else:
        halves = b.emit("split_with_sizes", wide, (half, half), 1)
    for value, formal in zip(halves, op.regions[0].inputs, strict=True):
        value.name = formal.name
    return halves


def _split_like(b: Builder, values: Sequence[Value], matrices: Value, mesh: Mesh) -> Value:
    """Give rows the split of the experts' width. Returns the last, with zeros for its padding."""
    shard, last = matrices.type.placement(_AXIS), values[-1]
    if not isinstance(shard, Shard):
        return last
    for value in values:
        value.type = value.type.placed(_AXIS, Shard(1, shard.tiling))
    if not shard.tiling.is_padded(mesh.size(_AXIS)):
        return last
    masked = b("mask_padding", last, 0.0, axis=_AXIS)
    masked.type, masked.name = last.type, last.name
    return masked
