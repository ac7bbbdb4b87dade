"""Pipeline cuts: which calls make up each chunk."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardwright.ir import operators, paths
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Graph
from shardwright.passes.base import Pass


@dataclass(frozen=True)
class Pipeline(Pass[Graph, Graph]):
    """Every live value is among a call's outputs, so a cut needs only a place."""

    name = "pipeline"
    requires = frozenset({"fold"})
    cuts: tuple[str, ...] = ()
    origins: Mapping[str, Location] = field(default_factory=dict)

    def apply(self, graph: Graph) -> Graph:
        first_calls = first_call_of_modules(graph)
        starts: dict[int, str] = {}
        for module in self.cuts:
            start = first_calls.get(module)
            if not start or start in starts:
                raise self._bad_cut(graph, module, start, starts)
            starts[start] = module
        ordered = sorted(starts)
        calls = (replace(c, chunk=bisect_right(ordered, i)) for i, c in enumerate(graph.calls))
        return replace(graph, calls=tuple(calls))

    def _bad_cut(
        self, graph: Graph, module: str, start: int | None, starts: Mapping[int, str]
    ) -> UserError:
        if start is None:
            cause = "the forward runs no operator in it"
        elif start == 0:
            cause = "the first stage would be empty"
        else:
            cause = f"there is nothing between it and the cut before `{starts[start]}`"
        points = list(cut_points(graph).values())
        fix = f"cut before `{points[len(points) // 2]}`, or " if points else ""
        return UserError(
            f"cannot cut before `{module}`: {cause}",
            at=self.origins.get(module),
            help=f"{fix}leave `cut` out to have the stages balanced",
        )


def first_call_of_modules(graph: Graph) -> dict[str, int]:
    """For each module, the call in which it first runs, in the order in which they start."""
    inside = {
        name: dict.fromkeys(
            op.origin.module for op in block.forward.ops if op.kind not in operators.LEAVES
        )
        for name, block in graph.blocks.items()
    }
    first: dict[str, int] = {}
    for index, call in enumerate(graph.calls):
        for module in inside[call.block]:
            for prefix in paths.prefixes(paths.absolute(module, call.module)):
                first.setdefault(prefix, index)
    return first


def cut_points(graph: Graph) -> dict[int, str]:
    """The calls that a `cut before` statement can name, each with that name."""
    first = first_call_of_modules(graph)
    points = {}
    for index, call in enumerate(graph.calls[1:], start=1):
        ops = graph.block_of(call).forward.ops
        entry = next((op for op in ops if op.kind == "weight"), ops[0] if ops else None)
        module = paths.absolute(entry.origin.module, call.module) if entry else ""
        names = [prefix for prefix in paths.prefixes(module) if first.get(prefix) == index]
        if names:
            points[index] = call.module if call.module in names else names[0]
    return points
