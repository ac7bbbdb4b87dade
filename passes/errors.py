"""Pointing a user at the line that an operator came from."""

from shardwright.ir.diagnostics import Location
from shardwright.ir.graph import Op


def source_of(op: Op) -> Location | None:
    origin = op.origin
    return Location(origin.file, origin.line, origin.text) if origin.file else None
