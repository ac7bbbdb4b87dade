"""The tables that a model indexes with a field of the batch, so that items can be checked."""

from typing import Any

from shardwright.compiler.task.weighing import OVER_CLASSES
from shardwright.ir.graph import Region, Value

_KEEPS_VALUES = frozenset({"reshape", "unsqueeze", "transpose", "permute"})


def indexed_tables(body: Region) -> dict[str, list[dict[str, Any]]]:
    """In the form of the runtime's `Tables`. `body` has canonical spellings."""
    fields: dict[Value, str] = {}
    found: dict[str, list[dict[str, Any]]] = {}

    def add(indices: Value, size: int, noun: str, ignored: int | None = None) -> None:
        table = {"size": size, "noun": noun, "ignored": ignored}
        if indices in fields and table not in found.setdefault(fields[indices], []):
            found[fields[indices]].append(table)

    for op in body.ops:
        if op.kind == "batch" and not op.result.dtype.is_floating_point:
            fields[op.result] = op.args[0]
        elif op.kind in _KEEPS_VALUES and op.args[0] in fields:
            fields[op.result] = fields[op.args[0]]
        elif op.kind == "lookup":
            add(op.args[1], op.args[0].shape[0], "rows of an embedding")
        elif op.kind in OVER_CLASSES:
            scores, targets, _, _, ignored, *_ = op.args
            add(targets, scores.shape[min(1, scores.ndim - 1)], "classes", ignored)
    return found
