"""Each distinct block as columns of operators: what computes or communicates, without the views."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from shardwright.backends.pictures.dot import spread_of
from shardwright.backends.report.layout import route
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.inspect.names import abbreviate
from shardwright.compiler.inspect.reasons import explain, gradients_in
from shardwright.ir.graph import Block, Graph, Op, Region, Value
from shardwright.ir.joined import label
from shardwright.ir.operators import ACCUMULATES, COLLECTIVES, FREE, LEAVES, is_started
from shardwright.ir.text import format_type
from shardwright.ir.types import Shard, TensorType

_UNDRAWN = FREE | {"reshape", "view", "transpose", "permute", "t", "expand", "squeeze", "unsqueeze"}
_UNDRAWN |= {"contiguous", "to", "bitcast", "take_chunk", "wait"}
_LONGEST_TITLE = 24
_TITLES = {"forward": "Forward", "backward": "Backward", "weight_grad": "Weight gradients"}


@dataclass(frozen=True)
class _Node:
    title: str
    detail: str
    look: str
    about: str
    weight: dict[str, Any] | None = None
    is_saved: bool = False
    is_port: bool = False


def describe_blocks(graph: Graph) -> list[dict[str, Any]]:
    calls: dict[str, list[str]] = {}
    for call in graph.calls:
        calls.setdefault(call.block, []).append(call.name)
    return [
        {
            "name": name,
            "count": len(names),
            "calls": abbreviate(names),
            "columns": list(_Drawing(graph.blocks[name]).columns()),
        }
        for name, names in calls.items()
    ]


class _Drawing:
    def __init__(self, block: Block) -> None:
        self.block = block
        whole = Region(ops=tuple(block.ops()))
        self.producers, self.users = whole.producers(), whole.users()
        self.reasons = {reason.op: reason.text for reason in explain(block)}
        self.saved = set(map(self._source, block.saved("forward")))

    def columns(self) -> Iterator[dict[str, Any]]:
        gradients = gradients_in(self.block)
        for phase, region in self.block.phases.items():
            ops = [op for op in region.ops if self._is_drawn(op)]
            again = [op for op in ops if gradients.isdisjoint(op.operands)]
            if phase == "backward" and again:
                yield self._column("Recomputed for the backward", Region(), again)
                ops = [op for op in ops if op not in again]
            if ops:
                yield self._column(_TITLES[phase], region, ops)

    def _is_drawn(self, op: Op) -> bool:
        if op.kind in LEAVES:
            return op.kind == "batch" and op in self.block.forward.ops
        if op.kind == "sum":  # A bias's gradient is drawn as one operator.
            return not all(user.kind in ACCUMULATES for user in self.users[op.result] or [op])
        return op.kind not in _UNDRAWN

    def _source(self, value: Value) -> Value:
        """What `value` is a view of."""
        while (op := self.producers.get(value)) and op.operands and not self._is_drawn(op):
            value = op.operands[0]
        return value

    def _column(self, title: str, ports: Region, ops: Sequence[Op]) -> dict[str, Any]:
        adding = _gradients_by_operator(ops)
        drawn = [op for op in ops if op.kind not in ACCUMULATES or op in adding]
        steps: list[tuple[_Node, Sequence[Value], Sequence[Value]]] = [
            *((self._port("input", value), (), (value,)) for value in ports.inputs),
            *((self._node(op, adding.get(op, [])), op.operands, op.results) for op in drawn),
            *((self._port("output", value), (value,), ()) for value in ports.outputs),
        ]
        rows = {value: row for row, (_, _, results) in enumerate(steps) for value in results}
        edges = (
            (rows[source], row)
            for row, (_, operands, _) in enumerate(steps)
            for source in map(self._source, operands)
            if source in rows
        )
        return {"title": title, "nodes": [asdict(s[0]) for s in steps], "edges": route(edges)}

    def _port(self, role: str, value: Value) -> _Node:
        title, type = f"{role} {value.name}".strip(), value.type
        about, is_saved = f"{title}\n{format_type(type)}", role == "input" and value in self.saved
        return _Node(title, _shape(type), spread_of(value), about, None, is_saved, is_port=True)

    def _node(self, op: Op, gradients: Sequence[str]) -> _Node:
        origin, values = op.origin, op.results or op.operands
        source = [f"{origin.file}:{origin.line}  {origin.text}"] if origin.file else []
        is_saved = not self.saved.isdisjoint(op.results)
        types = [format_type(result.type) for result in op.results]
        if op.kind in COLLECTIVES:
            title = f"{op.kind.replace('_', '-')} over {op.kwargs.get('axis') or op.args[1]}"
            size = format_size(max(op.args[0].type.nbytes, op.result.type.nbytes))
            hidden = ["runs under the products that follow"] if is_started(op) else []
            about = "\n".join([title, self.reasons[op], *hidden, *source])
            return _Node(title, size, "collective", about, is_saved=is_saved)
        kind = op.kind.removeprefix("native_")
        module = origin.module.rpartition(".")[2].lstrip("/")
        title, weight = kind, self._weight(op)
        if module and (weight or gradients) and kind != "add":
            title = module if len(module + kind) > _LONGEST_TITLE else f"{module}: {kind}"
        detail = _shape(values[0].type) if values else ""
        added = "\N{NABLA} " + ", ".join(name.rpartition(".")[2] for name in gradients)
        look = spread_of(values[0]) if values else "whole"
        if op.kind == "batch":
            title = f"batch {op.args[0]}"
        elif op.kind in ACCUMULATES:
            title, detail = f"{module}: gradients" if module else "gradients", added
            look = "split" if any(spread_of(each) != "whole" for each in values) else "whole"
        elif gradients:
            detail += f"; {added}"
        types += [f"adds to the gradient of {name}" for name in gradients]
        about = "\n".join([f"{op.kind} {origin.module}".strip(), *types, *source])
        return _Node(title, detail, look, about, weight, is_saved, op.kind == "batch")

    def _weight(self, op: Op) -> dict[str, Any] | None:
        """The largest that the operator reads."""
        makers = (self.producers.get(self._source(operand)) for operand in op.operands)
        weights = [maker for maker in makers if maker and maker.kind == "weight"]
        if not weights:
            return None
        weight = max(weights, key=lambda maker: maker.result.type.numel)
        type = weight.result.type
        shards = [(axis, where.dim) for axis, where in type.placements if isinstance(where, Shard)]
        return {
            "shape": _shape(type),
            "dim": shards[0][1] if shards else None,
            "split": ", ".join(f"dim {dim} over {axis}" for axis, dim in shards) or "whole",
            "about": f"{label(weight.args[0])}\n{format_type(type)}",
        }


def _gradients_by_operator(ops: Sequence[Op]) -> dict[Op, list[str]]:
    """A module's weight gradients are drawn on its first operator, or else as one of their own."""
    first: dict[str, Op] = {}
    for op in sorted(ops, key=lambda op: op.kind in ACCUMULATES):
        if op.kind not in COLLECTIVES and op.origin.module:
            first.setdefault(op.origin.module, op)
    found: dict[Op, list[str]] = {}
    for op in (op for op in ops if op.kind in ACCUMULATES):
        found.setdefault(first.get(op.origin.module, op), []).append(label(op.args[0]))
    return found


def _shape(type: TensorType) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, type.shape)) or "scalar"
