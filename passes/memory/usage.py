"""Bytes, by what they hold."""

from typing import NamedTuple

from shardwright.ir.strategy import Tier


class Usage(NamedTuple):
    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    """Master weights and moments."""
    activations: int = 0
    communication: int = 0
    """Transient whole weights and gradients, and pipeline messages that no run is using."""
    host: int = 0
    disk: int = 0

    @property
    def device(self) -> int:
        return sum(self) - self.host - self.disk


def kind_on(tier: Tier, kind: str) -> str:
    """What counts as `kind` on the device counts as host or disk once it is offloaded."""
    return {"none": kind, "cpu": "host", "nvme": "disk"}[tier]
