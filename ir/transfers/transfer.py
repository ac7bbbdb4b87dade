"""One collective, send or receive."""

from dataclasses import dataclass
from typing import Literal

import torch

from shardwright.ir.graph import Op
from shardwright.ir.operators import is_started
from shardwright.ir.program import (
    Bucket,
    Message,
)

WORLD = "all"
Purpose = Literal[
    "operator",
    "weights",
    "gradients",
    "message",
    "replicas",
    "tied",
    "copies",
    "nan",
    "update",
    "directions",
    "steps",
]


@dataclass(frozen=True)
class Ranks:
    """Those that take part: `size` ranks, `stride` apart on a mesh axis or in the `WORLD`."""

    axis: str
    size: int
    stride: int = 1
    stages: tuple[int, ...] = ()
    """Along `pp`, the stages themselves."""


@dataclass(frozen=True)
class Transfer:
    """One collective, send or receive, which every rank of a stage makes."""

    kind: str
    ranks: Ranks
    elements: int
    """Of the larger tensor, padding included. Where ranks differ, the most."""
    dtype: torch.dtype
    purpose: Purpose
    subject: Op | Bucket | Message | None = None
    by_rank: tuple[int, ...] = ()
    """Where ranks differ, the elements of the first few or all. One with none makes no call."""
    is_scaled: bool = False
    """In a loop's short last turn, the size is scaled from the types, which are a full turn's."""

    @property
    def is_started(self) -> bool:
        """Whether it is in a block, and awaited there before the next transfer or the end."""
        return isinstance(self.subject, Op) and is_started(self.subject)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize
