"""The layout to compile for: everything the passes are told, with patterns resolved to modules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shardwright.ir.diagnostics import Location

SplitKind = Literal["column", "row", "none"]

DEFAULT_CHUNKS = {"interleaved": 2, "zbv": 2}
"""The schedules that put several chunks on a stage."""


@dataclass(frozen=True)
class Mesh:
    """Named axes, outermost first: ranks that differ on the last axis alone are neighbours."""

    axes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, *, dp: int = 1, tp: int = 1, pp: int = 1) -> "Mesh":
        return cls((("pp", pp), ("dp", dp), ("tp", tp)))

    def size(self, axis: str) -> int:
        return dict(self.axes).get(axis, 1)

    @property
    def world_size(self) -> int:
        return math.prod(size for _, size in self.axes)


@dataclass(frozen=True, kw_only=True)
class Strategy:
    mesh: Mesh = field(default_factory=Mesh.of)
    zero: int = 0
    schedule: str = "1f1b"
    chunks: int = 1
    """Model chunks on each pipeline rank."""
    micro_batches: int = 1
    """Micro-batches that one rank runs in a step."""
    sequence: bool = False
    attention: Literal["fused", "math"] = "fused"
    splits: Mapping[str, SplitKind] = field(default_factory=dict)
    """Module path to its tensor-parallel split. The tensor pass decides the modules left out."""
    cuts: tuple[str, ...] | None = None
    """The module that starts each chunk after the first. None asks for balanced cuts."""
    recompute: tuple[str, ...] | Literal["full"] = ()
    """Modules whose activations are computed again in the backward, or every layer."""
    rules: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The sharding rules of the user's own operators."""
    origins: Mapping[tuple[str, str], Location] = field(default_factory=dict, compare=False)
    """Where the user wrote each ("split" | "cut" | "recompute", module path), for errors."""
