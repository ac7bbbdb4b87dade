"""Recompute: drop chosen activations after the forward and compute them again when needed."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from shardwright.ir import paths
from shardwright.ir.builder import Builder, prune, substitute
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Block, Call, Graph, Op, Phase, Region, Value
from shardwright.ir.operators import LEAVES, may_alias
from shardwright.ir.types import COPY
from shardwright.passes.base import Pass
from shardwright.passes.variants import specialize


@dataclass(frozen=True)
class Recompute(Pass[Graph, Graph]):
    name = "recompute"
    requires = frozenset({"backward"})
    precedes = frozenset({"schedule"})
    modules: tuple[str, ...] | Literal["full"] = ()
    gathers: bool = False
    """Of each input that is gathered for a split operator, keep only this rank's slice."""
    origins: Mapping[str, Location] = field(default_factory=dict)

    def apply(self, graph: Graph) -> Graph:
        if self.modules:
            graph = self._recompute(graph)
        if self.gathers:
            graph = specialize(graph, [None] * len(graph.calls), lambda block, _: _regather(block))
        return graph

    def _recompute(self, graph: Graph) -> Graph:
        has_layers = any(call.layer for call in graph.calls)
        chosen = [self._modules_in(graph, call, has_layers) for call in graph.calls]
        if not any(chosen):
            raise UserError(
                f"there is nothing to recompute in `{self.modules[0]}`",
                at=self.origins.get(self.modules[0]),
                note="the forward runs no operator in it",
                help="name a module that the model calls",
            )
        return specialize(graph, chosen, _recompute_modules)

    def _modules_in(self, graph: Graph, call: Call, has_layers: bool) -> frozenset[str]:
        """The modules of a call, by their names in its block, whose operators are recomputed."""
        inside = {op.origin.module for op in graph.block_of(call).forward.ops}
        if self.modules == "full":
            return frozenset(inside if call.layer or not has_layers else ())
        named = set(self.modules)
        return frozenset(
            module
            for module in inside
            if named.intersection(paths.prefixes(paths.absolute(module, call.module)))
        )


def _recompute_modules(block: Block, modules: frozenset[str]) -> Block:
    if not modules:
        return block
    dropped = {op for op in block.forward.ops if op.origin.module in modules}
    return replace(rematerialize(block, dropped), name=f"{block.name}_recomputed")


def _regather(block: Block) -> Block:
    gathered: set[Value] = set()
    dropped = set()
    for op in block.forward.ops:
        is_gather = op.kind == "all_gather" and op.result.type.placement(op.args[1]) is COPY
        if is_gather or (may_alias(op) and not gathered.isdisjoint(op.operands)):
            dropped.add(op)
            gathered.update(op.results)
    return rematerialize(block, dropped)


def rematerialize(block: Block, dropped: Collection[Op]) -> Block:
    """Make each phase repeat those operators of earlier phases, instead of having them saved.

    Leaves are always repeated, since they cost nothing and a weight may have moved meanwhile.
    """
    phases: dict[Phase, Region] = {}
    earlier: list[Op] = []
    for phase, region in block.phases.items():
        repeatable = [op for op in earlier if op in dropped or op.kind in LEAVES]
        phases[phase] = _with_repeats(region, repeatable, len(repeatable) == len(earlier))
        earlier += region.ops
    needed: set[Value] = set()
    for phase in reversed(phases):
        phases[phase] = prune(phases[phase], keep=needed)
        needed.update(phases[phase].used())
    return replace(block, phases=phases)


def _with_repeats(region: Region, repeatable: list[Op], at_start: bool) -> Region:
    """Repeat operators just before the first use of their results, or all `at_start`."""
    producers = {result: op for op in repeatable for result in op.results}
    builder = Builder()
    mapping: dict[Value, Value] = {}

    def repeat(values: Iterable[Value]) -> None:
        missing: set[Op] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in producers and value not in mapping and producers[value] not in missing:
                missing.add(producers[value])
                pending += producers[value].operands
        for op in filter(missing.__contains__, repeatable if missing else ()):
            builder.clone(op, mapping)

    if at_start:
        repeat(region.used())
    for op in region.ops:
        repeat(op.operands)
        builder.append(substitute(op, mapping))
    return builder.region(region.inputs, region.outputs)
