"""Tensor parallelism: splits found from the graph and spread by one rule for each operator."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Block, Graph
from shardwright.ir.strategy import SplitKind
from shardwright.ir.types import Placement
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.tensor.biases import attach_biases, detach_biases
from shardwright.passes.tensor.directives import allowed_dims, splits_made
from shardwright.passes.tensor.lower import Lowering
from shardwright.passes.tensor.propagate import Demand, Propagator
from shardwright.passes.tensor.search import Search
from shardwright.passes.tensor.sequence import split_sequence
from shardwright.passes.tensor.tables import find_tables, place_tables
from shardwright.passes.tensor.user_rules import check_local_shapes
from shardwright.passes.variants import with_blocks

Weights = tuple[tuple[str, Demand, bool], ...]
"""For each parameter of a call: its name in the block, its demand, and whether it is shared."""


@dataclass(frozen=True)
class Tensor(Pass[Graph, Graph]):
    name = "tensor"
    requires = frozenset({"fold"})
    precedes = frozenset({"backward"})
    axis: str = "tp"
    splits: Mapping[str, SplitKind] = field(default_factory=dict)
    sequence: bool = False
    rules: Mapping[str, str] = field(default_factory=dict)
    """For the user's own operators."""
    origins: Mapping[str, Location] = field(default_factory=dict)

    def apply(self, graph: Graph) -> Graph:
        ranks = graph.mesh.size(self.axis)
        if ranks == 1:
            return graph
        allowed = allowed_dims(graph, self.splits, self.origins)
        shared, buffers = dataflow.shared_parameters(graph), dataflow.buffer_names(graph)
        parameters = dict(graph.parameters)
        demands = {name: Demand(dims=allowed.get(name)) for name in parameters}
        split_block = cache(self._split_block)
        blocks: list[Block] = []
        tables: tuple[bool, ...] = ()
        for call in graph.calls:
            weights = tuple(
                (local, demands[name], name in shared)
                for local, name in call.weights.items()
                if name not in buffers
            )
            given = blocks[-1].forward.outputs if blocks else ()
            inputs = tuple(value.type.placement(self.axis) for value in given)
            block, tables = split_block(graph.block_of(call), inputs, tables, weights, ranks)
            blocks.append(block)
            for op in blocks[-1].forward.ops:
                if op.kind == "weight":
                    name = call.weights[op.args[0]]
                    parameters[name] = replace(parameters[name], type=op.result.type)
                    demands[name] = Demand(placement=op.result.type.placement(self.axis))
        result = with_blocks(replace(graph, parameters=parameters), blocks)
        self._check_splits(result, ranks)
        return result

    def _split_block(
        self,
        block: Block,
        inputs: tuple[Placement, ...],
        tables: tuple[bool, ...],
        weights: Weights,
        ranks: int,
    ) -> tuple[Block, tuple[bool, ...]]:
        """`tables` says which inputs follow from weights alone; the result, which outputs do."""
        body = detach_biases(block.forward)
        values = {op.args[0]: op.result for op in body.ops if op.kind == "weight"}
        demands = {values[local]: demand for local, demand, _ in weights}
        buffers = values.keys() - {local for local, _, _ in weights}
        plan = Propagator(body, dataflow.constant_values(body, buffers), demands, self.rules, ranks)
        plan.tables = find_tables(body, inputs, tables)
        Search(plan).run()
        edges = split_sequence(plan, inputs) if self.sequence else {}
        shared = {values[local] for local, _, is_shared in weights if is_shared}
        lowered = Lowering(plan, shared, self.axis).run({**edges, **place_tables(plan)})
        check_local_shapes(lowered, self.rules)
        tables = tuple(value in plan.tables for value in body.outputs)
        return Block(block.name, {"forward": attach_biases(lowered)}), tables

    def _check_splits(self, graph: Graph, ranks: int) -> None:
        made = splits_made(graph, self.axis)
        for module, kind in self.splits.items():
            if kind != "none" and made.get(module) != kind:
                raise UserError(
                    f"`{module}` cannot be split by {kind} over {ranks} ranks",
                    at=self.origins.get(module),
                    note="that dimension has a single element, or another split needs it whole",
                    help="leave the statement out, and the compiler chooses the split",
                )
