"""Which tensor of the plain model each value between two calls is.

A value is a module's result if it is the only one of its type that leaves the module, and a
module's argument if it is the only one of its type that enters. The same must hold of the plain
module when it runs. Any other value is left out of the comparison.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardwright.compiler.check.plan import Plan
from shardwright.ir import operators, paths
from shardwright.ir.graph import Graph, Op, Phase, Value
from shardwright.ir.types import LOCAL, TensorType
from shardwright.passes import dataflow


@dataclass(frozen=True)
class Tap:
    """The one tensor of a type that enters or leaves a module in one of its runs."""

    module: str
    side: Literal["argument", "result"]
    turn: int
    turns: int
    """How often the module runs in one forward."""
    type: TensorType


@dataclass(frozen=True)
class Boundary:
    """One result of a call's forward or backward."""

    call: int
    phase: Phase
    position: int
    type: TensorType
    """On one rank."""
    taps: tuple[Tap, ...]
    """Places at which the plain model may show it, the likeliest first."""
    positions: int | None = None
    """The dimension that is split over cp."""


@dataclass(eq=False)
class _Node:
    """A value of the whole forward, whatever the calls that hand it on."""

    type: TensorType
    made_at: int
    used_at: list[int] = field(default_factory=list)


def find_boundaries(plan: Plan, modules: Mapping[str, str]) -> list[Boundary]:
    """`modules` gives each module path the first path of the same module."""
    flat = _Flat(plan.folded, modules)
    found, is_split = [], plan.graph.mesh.size("cp") > 1
    for index, (nodes, needed) in enumerate(zip(flat.crossing, _needs(plan.folded), strict=True)):
        wanted = [node for node, needs in zip(nodes, needed, strict=True) if needs]
        sides: list[tuple[int, Phase, list[_Node]]] = [
            (index, "forward", nodes),
            (index + 1, "backward", wanted),
        ]
        for call, phase, crossing in sides:
            results = plan.graph.block_of(plan.graph.calls[call]).phases[phase].outputs
            if [v.ndim for v in results] != [len(node.type.shape) for node in crossing]:
                continue
            for position, (node, value) in enumerate(zip(crossing, results, strict=True)):
                is_local = any(placement is LOCAL for _, placement in value.type.placements)
                taps = tuple(flat.taps(node, index if phase == "backward" else None))
                dim = _positions_dim(plan, shape := value.type.global_shape, node.type.shape)
                fits = dim is not None if is_split else shape == node.type.shape
                if taps and fits and value.dtype.is_floating_point and not is_local:
                    found.append(Boundary(call, phase, position, value.type, taps, dim))
    return found


def _positions_dim(plan: Plan, part: tuple[int, ...], whole: tuple[int, ...]) -> int | None:
    """The dimension that cp splits, if the positions have it to themselves."""
    train, ranks = plan.settings["train"], plan.graph.mesh.size("cp")
    lengths = train["seq_len"], train.get("decoder_seq_len")
    dims = [dim for dim, size in enumerate(whole) if size in lengths and size == part[dim] * ranks]
    return dims[0] if dims and ranks > 1 else None


def _needs(graph: Graph) -> Iterator[list[bool]]:
    """For each call but the last, which of its outputs get a gradient."""
    needed: list[bool] = []
    for call in graph.calls[:-1]:
        body = graph.block_of(call).forward
        inputs = [value for value, needs in zip(body.inputs, needed, strict=True) if needs]
        trained = frozenset(
            key for key, name in call.weights.items() if graph.parameters[name].role == "trainable"
        )
        needing = dataflow.needing_gradient(body, inputs, trained)
        needed = [output in needing for output in body.outputs]
        yield needed


@dataclass(eq=False)
class _Run:
    """Consecutive operators within one module."""

    module: str
    turn: int
    span: range


class _Flat:
    """The chain of calls as one list of operators."""

    def __init__(self, graph: Graph, modules: Mapping[str, str]) -> None:
        self.crossing: list[list[_Node]] = []
        self._operands: list[list[_Node]] = []
        self._results: list[list[_Node]] = []
        self._calls: list[int] = []
        self._runs: list[list[_Run]] = []
        self._turns: Counter[str] = Counter()
        self._open: dict[str, _Run] = {}
        self._modules = modules
        carried: list[_Node] = []
        for index, call in enumerate(graph.calls):
            body = graph.block_of(call).forward
            nodes = dict(zip(body.inputs, carried, strict=True))
            for op in body.ops:
                if op.kind not in operators.LEAVES:
                    self._add(op, paths.absolute(op.origin.module, call.module), index, nodes)
            carried = [nodes[value] for value in body.outputs]
            self.crossing.append(carried)
        self.crossing.pop()  # the loss

    def _add(self, op: Op, module: str, call: int, nodes: dict[Value, _Node]) -> None:
        now = len(self._calls)
        self._calls.append(call)
        self._operands.append([nodes[value] for value in op.operands if value in nodes])
        for node in self._operands[-1]:
            node.used_at.append(now)
        nodes.update({value: _Node(value.type, now) for value in op.results})
        self._results.append([nodes[value] for value in op.results])

        before, self._open = self._open, {}
        for path in paths.prefixes(module):
            if (first := self._modules.get(path)) is None:
                continue
            if (run := before.get(path)) is None:
                run = _Run(first, self._turns[first], range(now, now))
                self._turns[first] += 1
            run.span = range(run.span.start, now + 1)
            self._open[path] = run
        self._runs.append(list(self._open.values()))

    def taps(self, node: _Node, after: int | None) -> Iterator[Tap]:
        """Where a value shows; or its gradient, as the call after call `after` returns it."""
        # That gradient lacks the terms of earlier users, which the plain model's would have.
        if after is not None and any(self._calls[use] <= after for use in node.used_at):
            return
        candidates: dict[Literal["argument", "result"], list[_Run]] = defaultdict(list)
        for run in self._runs[node.made_at]:
            leaving = {
                made
                for now in run.span
                for made in self._results[now]
                if made.type == node.type and any(use not in run.span for use in made.used_at)
            }
            if leaving == {node}:
                candidates["result"].append(run)
        for run in dict.fromkeys(run for use in node.used_at for run in self._runs[use]):
            entering = {
                used
                for now in run.span
                for used in self._operands[now]
                if used.type == node.type and used.made_at not in run.span
            }
            # The module may have been given a copy, whose gradient lacks the other users' terms.
            has_all_users = after is None or all(use in run.span for use in node.used_at)
            if entering == {node} and has_all_users:
                candidates["argument"].append(run)
        for side, runs in candidates.items():
            for run in runs:
                yield Tap(run.module, side, run.turn, self._turns[run.module], node.type)
