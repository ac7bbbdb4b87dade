"""Fold: one long trace becomes a chain of calls, in which equal layers share a block."""

from collections import defaultdict
from dataclasses import dataclass, replace

from shardwright.ir import operators, paths
from shardwright.ir.builder import Builder, prune
from shardwright.ir.graph import CONSTANTS, Block, Call, Graph, Op, Region, Value
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.fold import scalars
from shardwright.passes.fold.masks import with_own_masks
from shardwright.passes.fold.names import name_values
from shardwright.passes.fold.segments import Segment, find_segments
from shardwright.passes.streams import number_streams
from shardwright.passes.variants import unique_name, with_blocks


@dataclass(frozen=True)
class Fold(Pass[Graph, Graph]):
    """Each call takes exactly what the one before it returns.

    A value that skips calls is handed through them, so the chain can be cut anywhere and no
    gradient is summed outside a block.
    """

    name = "fold"
    requires = frozenset({"canonicalize"})
    cuts: tuple[str, ...] = ()
    """Modules at which a call must start."""

    def apply(self, graph: Graph) -> Graph:
        trace = _Trace(graph, self.cuts)
        calls: list[Call] = []
        bodies: list[Region] = []
        for position, segment in enumerate(trace.segments):
            body, weights = trace.body(position)
            name = segment.layer or _role(position, len(trace.segments))
            name = unique_name(name, [CONSTANTS, *(call.name for call in calls)])
            calls.append(Call(name, "", segment.layer or "", weights, layer=bool(segment.layer)))
            bodies.append(body)

        alike: dict[str, list[int]] = defaultdict(list)
        for position, body in enumerate(bodies):
            alike[scalars.structure(body)].append(position)
        blocks: dict[int, Block] = {}
        for positions in alike.values():
            body, bound = scalars.merge([bodies[position] for position in positions])
            name_values(body)
            first = calls[positions[0]]
            block = Block(
                "layer" if first.layer else first.name, {"forward": number_streams([body])[0]}
            )
            for position, numbers in zip(positions, bound, strict=True):
                blocks[position] = block
                calls[position] = replace(calls[position], scalars=numbers)
        folded = replace(graph, calls=tuple(calls), constants=trace.constants)
        return with_blocks(folded, [blocks[position] for position in range(len(calls))])


def _role(position: int, count: int) -> str:
    if count == 1:
        return "model"
    return "embedding" if position == 0 else "head" if position == count - 1 else "bridge"


def _within(layer: str, op: Op) -> Op:
    """With paths that start at the layer, as they do in every layer that is like it."""
    origin = replace(op.origin, module=paths.relative(op.origin.module, layer))
    regions = (replace(r, ops=tuple(_within(layer, each) for each in r.ops)) for r in op.regions)
    return replace(op, origin=origin, regions=tuple(regions))


class _Trace:
    """The flat trace, divided into segments and constants."""

    def __init__(self, graph: Graph, cuts: tuple[str, ...]) -> None:
        self.flat = flat = graph.block_of(graph.calls[0]).forward
        self.producers = flat.producers()
        buffers = dataflow.buffer_names(graph)
        self.fixed = dataflow.constant_values(flat, buffers)
        weights = {op.result: op.args[0] for op in flat.ops if op.kind == "weight"}
        parameters = {value: name for value, name in weights.items() if name not in buffers}
        ops = [op for op in flat.ops if op.kind not in operators.LEAVES]
        self.segments = with_own_masks(find_segments(ops, parameters, cuts), flat, self.fixed)
        self.constants = self._hoist_constants()
        self.hoisted = set(self.constants.outputs)

        self.readers = self._readers()
        self.shared = {name for v, name in parameters.items() if len(self.readers[v]) > 1}
        self.carried: list[list[Value]] = [[] for _ in range(len(self.segments) + 1)]
        for position, segment in enumerate(self.segments):
            for value in (result for op in segment.ops for result in op.results):
                for boundary in range(position, max(self.readers[value], default=position)):
                    self.carried[boundary + 1].append(value)

    def _readers(self) -> dict[Value, set[int]]:
        readers: dict[Value, set[int]] = defaultdict(set)
        for position, segment in enumerate(self.segments):
            for op in segment.ops:
                for operand in op.operands:
                    readers[operand].add(position)
        for output in self.flat.outputs:
            readers[output].add(len(self.segments))
        return readers

    def _hoist_constants(self) -> Region:
        """Move out all constants but those that one layer makes for itself alone."""
        readers = self._readers()
        moved = [
            value
            for position, segment in enumerate(self.segments)
            for op in segment.ops
            for value in op.results
            if value in self.fixed and (segment.layer is None or readers[value] - {position})
        ]
        region = prune(replace(self.flat, outputs=tuple(moved)))
        gone = set(region.ops)
        remaining = (
            Segment(s.layer, [op for op in s.ops if op not in gone]) for s in self.segments
        )
        self.segments = [segment for segment in remaining if segment.ops]

        readers = self._readers()
        computed = (v for op in region.ops if op.kind != "weight" for v in op.results)
        outputs = [value for value in computed if readers[value]]
        names: list[str] = []
        for value in outputs:
            value.name = unique_name(self._nearest_name(value), names)
            names.append(value.name)
        return replace(region, outputs=tuple(outputs))

    def _nearest_name(self, value: Value) -> str:
        while not value.name and self.producers[value].operands:
            value = self.producers[value].operands[0]
        return value.name or ("positions" if self.producers[value].kind == "arange" else "table")

    def body(self, position: int) -> tuple[Region, dict[str, str]]:
        """A segment as a closed region, and the parameter behind each of its weight names."""
        segment, builder = self.segments[position], Builder()
        module = segment.layer or ""
        inputs = [Value(value.type, value.name) for value in self.carried[position]]
        mapping = dict(zip(self.carried[position], inputs, strict=True))
        weights: dict[str, str] = {}
        for op in (_within(module, op) for op in segment.ops):
            builder.origin = op.origin
            for operand in op.operands:
                if operand not in mapping:
                    kind, name = self._leaf(operand, module, weights)
                    mapping[operand] = builder.declare(kind, name, type=operand.type)
            builder.clone(op, mapping)
        outputs = (mapping[value] for value in self.carried[position + 1])
        return builder.region(inputs, outputs), weights

    def _leaf(self, value: Value, module: str, weights: dict[str, str]) -> tuple[str, str]:
        if value in self.hoisted:
            return "constant", value.name
        producer: Op = self.producers[value]
        name = producer.args[0]
        if producer.kind != "weight":
            return producer.kind, name
        # A shared parameter has one name for all its users, and no other may shadow it.
        local = name
        if name not in self.shared:
            local = unique_name(paths.relative(name, module).lstrip("/"), [*weights, *self.shared])
        weights[local] = name
        return "weight", local
