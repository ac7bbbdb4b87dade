"""Building and rewriting regions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.ir import operators
from shardwright.ir.graph import Op, Origin, Region, Value, map_values, values_in
from shardwright.ir.types import LOCAL, Placement, TensorType


class Builder:
    """Appends operators to a list, inferring their result types.

    A result is `LOCAL` on every axis on which an operand is not replicated, until the caller,
    who knows what the operators add up to, gives it its real placement.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.origin = Origin()
        self.producers: dict[Value, Op] = {}

    def __call__(self, kind: str, *args: Any, **kwargs: Any) -> Value:
        """Emit an operator and return its first result."""
        return self.emit(kind, *args, **kwargs)[0]

    def emit(self, kind: str, *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        operands = values_in((args, tuple(kwargs.values())))
        axes = sorted({axis for operand in operands for axis, _ in operand.type.placements})
        local = tuple((axis, LOCAL) for axis in axes)
        types = [replace(t, placements=local) for t in operators.infer(kind, args, kwargs)]
        return self.append(Op(kind, args, kwargs, tuple(map(Value, types)), self.origin))

    def declare(self, kind: str, *args: Any, type: TensorType, name: str = "") -> Value:
        return self.append(Op(kind, args, {}, (Value(type, name),), self.origin))[0]

    def convert(self, value: Value, axis: str, placement: Placement, ranks: int) -> Value:
        """Move a value to another placement by one row of the conversion table."""
        before = value.type.placement(axis)
        if before == placement:
            return value
        kind = operators.conversion(before, placement)
        assert kind is not None, f"no conversion from {before} to {placement}"
        moved = value.type.distributed(axis, placement, ranks)
        return self.declare(kind, value, axis, type=moved, name=value.name)

    def append(self, op: Op) -> tuple[Value, ...]:
        self.ops.append(op)
        self.producers.update(dict.fromkeys(op.results, op))
        return op.results

    def clone(self, op: Op, mapping: dict[Value, Value]) -> tuple[Value, ...]:
        """Append a copy of `op` with operands from `mapping`, and add its results there."""
        results = tuple(Value(result.type, result.name) for result in op.results)
        self.append(replace(substitute(op, mapping), results=results))
        mapping.update(zip(op.results, results, strict=True))
        return results

    def inline(self, region: Region, inputs: Sequence[Value]) -> list[Value]:
        """Emit a closed region's operators on these inputs, which may have other shapes."""
        mapping = dict(zip(region.inputs, inputs, strict=True))
        for op in region.ops:
            args, kwargs = map_values((op.args, dict(op.kwargs)), mapping.__getitem__)
            if op.origin.file:
                self.origin = replace(op.origin, module=self.origin.module)
            for old, new in zip(op.results, self.emit(op.kind, *args, **kwargs), strict=True):
                new.name = old.name
                mapping[old] = new
        return [mapping[output] for output in region.outputs]

    def made_by(self, value: Any, kind: str) -> Op | None:
        """The operator that produced `value`, if it is of this kind."""
        op = self.producers.get(value) if isinstance(value, Value) else None
        return op if op is not None and op.kind == kind else None

    def region(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Region:
        return Region(tuple(inputs), tuple(self.ops), tuple(outputs))


def substitute(op: Op, mapping: Mapping[Value, Value]) -> Op:
    """The same operator and results, on other operands."""
    if not any(operand in mapping for operand in op.operands):
        return op
    args, kwargs = map_values((op.args, dict(op.kwargs)), lambda v: mapping.get(v, v))
    return replace(op, args=args, kwargs=kwargs)


Rewrite = Callable[[Builder, Op], Value | Sequence[Value] | None]
"""Returns what replaces the operator's results, or None to keep it."""


def rewrite(region: Region, rule: Rewrite) -> Region:
    """Offer each operator, on its already rewritten operands, to `rule`."""
    builder = Builder()
    mapping: dict[Value, Value] = {}
    for original in region.ops:
        op = substitute(original, mapping)
        builder.origin = op.origin
        replacement = rule(builder, op)
        if replacement is None:
            builder.append(op)
            continue
        values = [replacement] if isinstance(replacement, Value) else replacement
        for old, new in zip(op.results, values, strict=True):
            new.name = new.name or old.name
            mapping[old] = new
    return builder.region(region.inputs, (mapping.get(v, v) for v in region.outputs))


def prune(region: Region, keep: Iterable[Value] = ()) -> Region:
    """Drop the operators that no output, effect or value in `keep` depends on."""
    live = {*region.outputs, *keep}
    ops = []
    for op in reversed(region.ops):
        if operators.has_effect(op) or live.intersection(op.results):
            ops.append(op)
            live.update(op.operands)
    return replace(region, ops=tuple(reversed(ops)))
