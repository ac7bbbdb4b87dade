"""The machines, and how a job gets onto them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardwright.compiler.config.schema.values import (
    Count,
    Size,
)


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    slurm: dict[str, Any] = field(default_factory=dict)
    """The batch script's account, partition, time and set-up lines."""


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    devices: Count | None = None
    """How many devices the job may use. None sets no limit."""
    device: Literal["cpu", "cuda"] | None = None
    """What the memory plan is for. None is cuda if this machine has a GPU."""
    device_memory: Size | None = None
    """The memory of one device, such as 80GiB. None is this machine's, if it has such a device."""
    devices_per_node: Count = 8
    """Ranks that share one node's `memory.host_budget`."""
