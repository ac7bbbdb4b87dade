"""A point of the search: a shape of the work, and what it does to save memory."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from shardwright.ir.strategy import Mesh, Offload, Strategy

AXES = ("dp", "tp", "pp")
"""Set together they fix the mesh, in which cp is 1 unless it is set too."""
RECOMPUTES = ("none", "selective", "full")
_TIERS = ("none", "cpu", "nvme")

KEYS = (
    *(f"parallel.{name}" for name in (*AXES, "cp", "ep", "sequence", "schedule", "chunks")),
    "train.micro_batch",
    "parallel.zero",
    "parallel.zero_group",
    "memory.recompute",
    *(f"memory.offload.{what}" for what in vars(Offload())),
)
"""What the planner may choose, in the order of `Layout.settings`."""


@dataclass(frozen=True)
class Shape:
    mesh: Mesh
    sequence: bool
    schedule: str
    chunks: int
    micro_batch: int
    micro_batches: int


@dataclass(frozen=True)
class Savings:
    zero: int
    zero_group: int | None
    recompute: str
    """One of `RECOMPUTES`, or what the user asked for."""
    offload: Offload

    def adds_to(self, other: "Savings") -> bool:
        """Whether these do all that `other` does, and so are no faster.

        ZeRO-1 does not add to ZeRO-0: it moves the same bytes, and updates fewer parameters.
        """
        tiers = zip(vars(self.offload).values(), vars(other.offload).values(), strict=True)
        return (
            self.zero_group == other.zero_group
            and (self.zero == other.zero or self.zero > other.zero > 0)
            and (
                self.recompute == other.recompute
                or RECOMPUTES.index(self.recompute) > RECOMPUTES.index(other.recompute)
            )
            and all(_TIERS.index(mine) >= _TIERS.index(theirs) for mine, theirs in tiers)
        )


@dataclass(frozen=True)
class Layout:
    shape: Shape
    savings: Savings

    @property
    def settings(self) -> dict[str, Any]:
        shape, savings = self.shape, self.savings
        values = (
            *map(shape.mesh.size, (*AXES, "cp", "ep")),
            *(shape.sequence, shape.schedule, shape.chunks, shape.micro_batch),
            *(savings.zero, savings.zero_group, savings.recompute),
            *vars(savings.offload).values(),
        )
        return dict(zip(KEYS, values, strict=True))

    def applied_to(self, other: Strategy) -> Strategy:
        """Another layout's strategy, made this one's. It spares a bound the loading of a config."""
        shape, savings = self.shape, self.savings

        def modules(mode: str, listed: Any) -> tuple[str, ...] | Literal["full"]:
            if savings.recompute not in RECOMPUTES:
                return listed
            return "full" if savings.recompute == mode else () if listed == "full" else listed

        return replace(
            other,
            mesh=shape.mesh,
            sequence=shape.sequence,
            schedule=shape.schedule,
            chunks=shape.chunks,
            micro_batches=shape.micro_batches,
            cuts=other.cuts or None,
            zero=savings.zero,
            zero_group=savings.zero_group,
            offload=savings.offload,
            recompute=modules("full", other.recompute),
            selective=modules("selective", other.selective),
        )
