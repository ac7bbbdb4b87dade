"""Recompute: drop chosen activations after the forward and compute them again when needed."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from shardwright.ir import paths
from shardwright.ir.builder import Builder, prune, substitute
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Block, Graph, Op, Phase, Region, Value
from shardwright.ir.operators import LEAVES, may_alias
from shardwright.ir.strategy import DeviceKind
from shardwright.ir.types import COPY, Placement
from shardwright.passes.base import Pass
from shardwright.passes.selective import worth_repeating
from shardwright.passes.variants import specialize

Modules = tuple[str, ...] | Literal["full"]
"""Module paths, or every layer."""


@dataclass(frozen=True)
class Recompute(Pass[Graph, Graph]):
    name = "recompute"
    requires = frozenset({"backward"})
    precedes = frozenset({"schedule"})
    modules: Modules = ()
    """All of their operators are repeated."""
    gathers: bool = False
    """Of each input that is gathered for a split operator, keep only this rank's slice."""
    origins: Mapping[str, Location] = field(default_factory=dict)
    selective: Modules = ()
    """Only their cheap or large values are dropped. `modules` wins where both name one."""
    device: DeviceKind = "cpu"
    """Its attention kernels decide which values are large."""

    def apply(self, graph: Graph) -> Graph:
        if not (self.modules or self.selective or self.gathers):
            return graph
        chosen = zip(*(self._find(graph, m) for m in (self.modules, self.selective)), strict=True)
        return specialize(graph, chosen, self._recompute)

    def _find(self, graph: Graph, modules: Modules) -> list[frozenset[str]]:
        """For each call, which of these modules its block has, by their names there."""
        has_layers = any(call.layer for call in graph.calls)
        inside = {
            name: frozenset(op.origin.module for op in block.forward.ops)
            for name, block in graph.blocks.items()
        }
        if modules == "full":
            return [
                inside[call.block] if call.layer or not has_layers else frozenset()
                for call in graph.calls
            ]
        named = set(modules)
        found = [
            frozenset(
                module
                for module in inside[call.block]
                if named and named.intersection(paths.prefixes(paths.absolute(module, call.module)))
            )
            for call in graph.calls
        ]
        if modules and not any(found):
            raise UserError(
                f"there is nothing to recompute in `{modules[0]}`",
                at=self.origins.get(modules[0]),
                note="the forward runs no operator in it",
                help="name a module that the model calls",
            )
        return found

    def _recompute(self, block: Block, chosen: tuple[frozenset[str], ...]) -> Block:
        ops = block.forward.ops
        whole, candidates = ({op for op in ops if op.origin.module in names} for names in chosen)
        dropped = whole | (gathers_in(ops, {COPY}) if self.gathers else set())
        candidates -= dropped
        cheap = worth_repeating(block, candidates, dropped, self.device) if candidates else set()
        suffix = "_recomputed" if whole else "_selective" if cheap else ""
        return replace(rematerialize(block, dropped | cheap), name=block.name + suffix)


def gathers_in(ops: Iterable[Op], placements: Collection[Placement]) -> set[Op]:
    """The all-gathers that give one of these placements, with the views of what they gather."""
    gathered: set[Value] = set()
    found = set()
    for op in ops:
        is_gather = op.kind == "all_gather" and op.result.type.placement(op.args[1]) in placements
        if is_gather or (may_alias(op) and not gathered.isdisjoint(op.operands)):
            found.add(op)
            gathered.update(op.results)
    return found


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
