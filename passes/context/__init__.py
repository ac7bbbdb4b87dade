"""Context parallelism: each rank runs the model on its own positions of every sample.

The sharding rules say where the positions lie in each tensor. An operator that treats them alike
runs on a rank's part, attention gets what it needs of the other ranks, and all else is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from shardwright.ir.context import AXIS
from shardwright.ir.graph import Block, Graph
from shardwright.passes.base import Pass
from shardwright.passes.context.blocks import Edge, split_block
from shardwright.passes.context.parts import Constants
from shardwright.passes.variants import with_blocks


@dataclass(frozen=True)
class Context(Pass[Graph, Graph]):
    name = "context"
    requires = frozenset({"fold"})
    precedes = frozenset({"tensor", "backward"})
    rules: Mapping[str, str] = field(default_factory=dict)
    """For the user's own operators."""

    def apply(self, graph: Graph) -> Graph:
        constants = Constants(graph.constants, graph.mesh.size(AXIS), self.rules)

        @cache
        def split(block: Block, given: Edge) -> tuple[Block, Edge]:
            body, handed_on = split_block(block.forward, given, constants, graph.mesh)
            return Block(block.name, {"forward": body}), handed_on

        blocks: list[Block] = []
        edge: Edge = ()
        for call in graph.calls:
            block, edge = split(graph.block_of(call), edge)
            blocks.append(block)
        return with_blocks(replace(graph, constants=constants.region(blocks)), blocks)
