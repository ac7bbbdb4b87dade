"""Numbers that differ between otherwise equal layers become arguments of one block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright.ir import paths
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.operators import SCALAR_TYPE
from shardwright.passes.variants import fingerprint, unique_name

_ARITHMETIC = {"mul": "scale", "div": "divisor", "add": "offset", "sub": "offset"}


def _number(op: Op) -> float | None:
    """The number in an operator that a call may bind."""
    if op.kind == "attention":
        return float(op.kwargs["scale"])
    if op.kind in _ARITHMETIC and not op.kwargs and isinstance(op.args[1], int | float):
        x = op.args[0]
        return float(op.args[1]) if x.ndim and x.dtype.is_floating_point else None
    return None


def _with_number(op: Op, number: Any) -> Op:
    if op.kind == "attention":
        return replace(op, kwargs={**op.kwargs, "scale": number})
    return replace(op, args=(op.args[0], number))


def structure(body: Region) -> str:
    """Equal for bodies that differ only in numbers that a call can bind."""

    def arguments(op: Op) -> Any:
        blanked = op if _number(op) is None else _with_number(op, None)
        return blanked.args, blanked.kwargs

    return fingerprint([body], arguments)


def merge(bodies: Sequence[Region]) -> tuple[Region, list[dict[str, float]]]:
    """One body for several of equal structure, and the scalars that make it each of them."""
    # The last has the names that the model's loop uses; the first has the embedding's.
    template = bodies[-1]
    ops: list[Op] = []
    scalars: list[dict[str, float]] = [{} for _ in bodies]
    for index, op in enumerate(template.ops):
        numbers = [n for body in bodies if (n := _number(body.ops[index])) is not None]
        if len(set(numbers)) > 1:
            words = paths.leaf(op.origin.module.lstrip("/")), _ARITHMETIC.get(op.kind, "scale")
            name = unique_name("_".join(filter(None, words)), scalars[0])
            for bound, number in zip(scalars, numbers, strict=True):
                bound[name] = number
            value = Value(SCALAR_TYPE, name)
            ops.append(Op("scalar", (name,), {}, (value,), op.origin))
            op = _with_number(op, value)
        ops.append(op)
    return replace(template, ops=tuple(ops)), scalars
