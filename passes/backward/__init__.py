"""The explicit backward: each block gets the operators that compute its gradients."""

from dataclasses import dataclass

from shardwright.ir.graph import Block, Graph
from shardwright.passes import dataflow
from shardwright.passes.backward.differentiate import Needs, differentiate
from shardwright.passes.base import Pass
from shardwright.passes.variants import specialize


@dataclass(frozen=True)
class Backward(Pass[Graph, Graph]):
    name = "backward"
    requires = frozenset({"fold"})

    def apply(self, graph: Graph) -> Graph:
        needs = []
        inputs: tuple[bool, ...] = ()
        for call in graph.calls:
            trainable = frozenset(
                local
                for local, name in call.weights.items()
                if graph.parameters[name].role == "trainable"
            )
            needs.append(Needs(inputs, trainable))
            inputs = _outputs_needing_gradient(graph.block_of(call), needs[-1])
        return specialize(graph, needs, differentiate)


def _outputs_needing_gradient(block: Block, needs: Needs) -> tuple[bool, ...]:
    needing = dataflow.needing_gradient(block.forward, needs.of(block.forward), needs.weights)
    return tuple(output in needing for output in block.forward.outputs)
