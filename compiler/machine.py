"""The device that a program is planned for: the config's, or else this machine's."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.config.sizes import parse_size
from shardwright.ir.strategy import DeviceKind

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def planned_device(cluster: ClusterConfig) -> DeviceKind:
    return cluster.device or ("cuda" if torch.cuda.is_available() else "cpu")


def device_memory(cluster: ClusterConfig) -> int | None:
    """The bytes of one device, or None for a GPU that is neither described nor here."""
    if cluster.device_memory is not None:
        return parse_size(cluster.device_memory)
    if planned_device(cluster) == "cpu":
        return host_memory()
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min((gpu.total_memory for gpu in gpus), default=None)


def host_memory() -> int:
    """This machine's RAM, or what its container is allowed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
