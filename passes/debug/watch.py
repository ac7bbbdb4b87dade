"""Watching the outputs of modules, and their gradients."""

from dataclasses import dataclass, replace
from functools import partial

from shardwright.ir.builder import Builder, rewrite, substitute
from shardwright.ir.graph import Block, Graph, Op, Phase, Region, Value
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import REPLICATE, Shard
from shardwright.passes.base import Pass
from shardwright.passes.debug.padding import unpadded
from shardwright.passes.variants import specialize


@dataclass(frozen=True)
class Watch(Pass[Graph, Graph]):
    """Turns each `watch` into `add_squares`.

    Tracing puts a `watch` on a module's output. As an identity it gets a placement and a gradient
    like any operator. `add_squares` has no result, so no later pass repeats it.
    """

    name = "watch"
    requires = frozenset({"backward"})
    precedes = frozenset({"recompute", "schedule"})

    def apply(self, graph: Graph) -> Graph:
        return specialize(graph, [graph.mesh] * len(graph.calls), _measured)


def _measured(block: Block, mesh: Mesh) -> Block:
    same: dict[Value, Value] = {}

    def measure(phase: Phase, b: Builder, op: Op) -> Value | None:
        if op.kind != "watch":
            return None
        (value,) = op.operands
        if value.type != op.result.type:
            value = b.declare("retag", value, type=op.result.type)
        placement = value.type.placement("tp")
        assert placement is REPLICATE or isinstance(placement, Shard), "a sum is still owed"
        quantity = "output" if phase == "forward" else "gradient"
        b.emit("add_squares", unpadded(b, value, mesh), quantity)
        same[op.result] = value
        return value

    phases: dict[Phase, Region] = {}
    for phase, region in block.phases.items():
        region = replace(region, ops=tuple(substitute(op, same) for op in region.ops))
        phases[phase] = rewrite(region, partial(measure, phase))
    return replace(block, phases=phases)
