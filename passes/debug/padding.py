"""A shard's padding may hold anything, so a probe must not see it."""

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Value
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import Shard


def unpadded(b: Builder, value: Value, mesh: Mesh) -> Value:
    """The value with zeros for its padding."""
    for axis, placement in value.type.placements:
        if isinstance(placement, Shard) and placement.tiling.is_padded(mesh.size(axis)):
            masked = b("mask_padding", value, 0.0, axis=axis)
            masked.type, masked.name = value.type, "unpadded"
            value = masked
    return value
