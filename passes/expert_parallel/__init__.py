"""Expert parallelism: each rank keeps some of the experts, and rows travel to them and back."""

from dataclasses import dataclass, replace

from shardwright.ir.graph import Block, Graph
from shardwright.passes.base import Pass
from shardwright.passes.expert_parallel.exchanges import with_exchanges
from shardwright.passes.expert_parallel.stacks import deal_out, stacked_parameters

__all__ = ["DispatchExperts"]


@dataclass(frozen=True)
class DispatchExperts(Pass[Graph, Graph]):
    """A stack's first dimension is split over `ep`, and padded where that does not divide it."""

    name = "dispatch-experts"
    requires = frozenset({"open-experts"})
    precedes = frozenset({"fuse", "backward"})
    load: float | None = None
    """The most rows to plan for on a rank, in even shares. None is the most that it can get."""

    def apply(self, graph: Graph) -> Graph:
        ranks, stacked = graph.mesh.ep, stacked_parameters(graph)
        parameters = {
            name: replace(each, type=deal_out(each.type, ranks)) if name in stacked else each
            for name, each in graph.parameters.items()
        }
        blocks = {
            name: Block(block.name, {"forward": with_exchanges(block.forward, ranks, self.load)})
            for name, block in graph.blocks.items()
        }
        return replace(graph, parameters=parameters, blocks=blocks)
