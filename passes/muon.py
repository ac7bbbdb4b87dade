"""Choose-matrices: which parameters Muon steps. AdamW has the rest.

Muon is for hidden matrices: those that multiply something learned, and whose result another weight
multiplies in turn. That leaves out embeddings and heads, whatever they are called.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph, Op, Region, Value
from shardwright.ir.strategy import Muon
from shardwright.passes import dataflow
from shardwright.passes.base import Pass

_PRODUCTS = {"linear": (2,), "matmul": (2, 3), "einsum": (2,), "experts": (3,), "function": (2,)}
"""The operators that multiply by a parameter, and the dimensions that it has if it is a matrix, or
a stack of them. The user's own operators count as a `function` does."""


@dataclass(frozen=True)
class ChooseMatrices(Pass[Graph, Graph]):
    name = "choose-matrices"
    requires = frozenset({"canonicalize"})
    precedes = frozenset({"fold"})
    steps: int = 5
    """Of the Newton-Schulz iteration."""
    stated: Mapping[str, bool] = field(default_factory=dict)
    """For the parameters that the user has spoken of, whether Muon steps them."""

    def apply(self, graph: Graph) -> Graph:
        (call,) = graph.calls
        hidden = _hidden_matrices(graph.block_of(call).forward, dataflow.buffer_names(graph))
        chosen = {
            name: replace(parameter, muon_steps=self.steps)
            for name, parameter in graph.parameters.items()
            if parameter.role == "trainable"
            and parameter.type.numel
            and self.stated.get(name, name in hidden and is_matrix(parameter.type.shape))
        }
        if not chosen:
            raise UserError(
                "Muon has no matrix to step",
                key="optimizer.name",
                note="it leaves embeddings, heads and vectors to AdamW",
                help="use adamw, or name matrices in optimizer.groups with `rule: muon`",
            )
        return replace(graph, parameters={**graph.parameters, **chosen})


def settled(muon: Muon, graph: Graph) -> Muon:
    """With the rule of every trained matrix that no group speaks of."""
    trained = (each for each in graph.parameters.values() if each.role == "trainable")
    matrices = (each for each in trained if is_matrix(each.type.global_shape))
    others = muon.vectors.union(muon.by_group)
    decided = {each.name: each.muon_steps > 0 for each in matrices if each.name not in others}
    return replace(muon, by_module=decided)


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Or a stack of matrices. One with a single row or column is a vector."""
    return len(shape) in (2, 3) and min(shape[-2:]) > 1


def _hidden_matrices(body: Region, buffers: set[str]) -> set[str]:
    weights = _weights_behind(body, buffers)
    learned: set[Value] = set()
    for op in body.ops:
        if not weights.keys().isdisjoint(op.results) or not learned.isdisjoint(op.operands):
            learned.update(op.results)

    hidden, outer, multiplied = set[str](), set[str](), set[Value]()
    for op in reversed(body.ops):
        is_multiplied = not multiplied.isdisjoint(op.results)
        factors = set(_factors(op, weights))
        if op.kind == "lookup" and op.args[0] in weights:
            outer.add(weights[op.args[0]])
        elif factors:
            has_learned_input = any(x in learned and x not in weights for x in op.operands)
            (hidden if is_multiplied and has_learned_input else outer).update(factors)
        if factors or is_multiplied:
            multiplied.update(op.operands)
    return hidden - outer


def _weights_behind(body: Region, buffers: set[str]) -> dict[Value, str]:
    """The values that are one parameter: as it is, or cast, transposed, scaled or cut up."""
    weights: dict[Value, str] = {}
    for op in body.ops:
        if op.kind == "weight" and op.args[0] not in buffers:
            weights[op.result] = op.args[0]
        elif len(op.operands) == 1 and op.operands[0] in weights:
            weights |= dict.fromkeys(op.results, weights[op.operands[0]])
    return weights


def _factors(op: Op, weights: Mapping[Value, str]) -> Iterator[str]:
    dimensions = _PRODUCTS.get("function" if "." in op.kind else op.kind, ())
    return (weights[x] for x in op.operands if x in weights and x.ndim in dimensions)
