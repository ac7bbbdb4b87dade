"""The explicit backward: each block gets the operators that compute its gradients."""

from collections.abc import Container
from dataclasses import dataclass

from shardwright.ir.graph import Graph, Role
from shardwright.passes.backward.differentiate import Needs, differentiate
from shardwright.passes.base import Pass
from shardwright.passes.variants import specialize


@dataclass(frozen=True)
class Backward(Pass[Graph, Graph]):
    name = "backward"
    requires = frozenset({"fold"})

    def apply(self, graph: Graph) -> Graph:
        return specialize(graph, needs_of_calls(graph), differentiate)


def needs_of_calls(graph: Graph, roles: Container[Role] = ("trainable",)) -> list[Needs]:
    """What each call owes, if the parameters of these roles are to get gradients."""
    needs = []
    inputs: tuple[bool, ...] = ()
    for call in graph.calls:
        keys = (key for key, name in call.weights.items() if graph.parameters[name].role in roles)
        needs.append(Needs(inputs, frozenset(keys)))
        forward = graph.block_of(call).forward
        inputs = tuple(map(needs[-1].values(forward).__contains__, forward.outputs))
    return needs
