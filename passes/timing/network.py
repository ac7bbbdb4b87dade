"""The time of a transfer, from the latency and the bandwidth of the level that it crosses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwright.ir.strategy import Mesh, Tier
from shardwright.ir.transfers import Transfer
from shardwright.passes.timing.hardware import Rates


@dataclass(frozen=True)
class Group:
    """`size` ranks, `stride` apart. All such groups of a stage communicate at once."""

    size: int
    stride: int


@dataclass(frozen=True)
class Network:
    rates: Rates
    mesh: Mesh
    ranks_per_node: int
    takes_cores: bool = False
    """Whether moving bytes stops the compute, as on a CPU."""

    def along(self, axis: str) -> Group:
        return Group(self.mesh.size(axis), self.mesh.stride(axis))

    def seconds(self, transfer: Transfer) -> float:
        """Of any collective in a Program."""
        ranks, nbytes = transfer.ranks, transfer.nbytes
        if ranks.stages:
            return self.between(ranks.stages, 2 * nbytes * (1 - 1 / ranks.size))
        stride = ranks.stride * self.along(ranks.axis).stride
        return self.collective(transfer.kind, nbytes, Group(ranks.size, stride))

    def hideable(self, transfer: Transfer) -> float:
        """The part of a started collective that compute can cover.

        gloo's own thread waits for the peers in an all-reduce, so only its bytes take a core.
        """
        if not self.takes_cores:
            return self.seconds(transfer)
        return self.seconds(replace(transfer, elements=0)) if transfer.kind == "all_reduce" else 0.0

    def collective(self, kind: str, nbytes: float, group: Group) -> float:
        """`nbytes` is the whole tensor. Bytes go round a ring, and latency is that of a tree."""
        if group.size == 1:
            return 0.0
        rounds, node = 2 if kind == "all_reduce" else 1, self.ranks_per_node
        sent, hops = nbytes * (1 - 1 / group.size), math.ceil(math.log2(group.size))
        if kind == "shift":  # All of it, to the next rank alone.
            sent, hops = nbytes, 1
        if node % (group.size * group.stride) == 0:
            return rounds * self._within(sent, hops)
        # A ring leaves each node once, however many of its members are there.
        members = max(1, min(group.size, node // group.stride))
        inside = self._within(sent, hops) if members > 1 else 0.0
        if kind == "all_to_all":  # No ring: each part goes straight to its rank.
            inside = self._within(nbytes * (members - 1) / group.size, hops) if inside else 0.0
            return max(inside, self._across(nbytes * (1 - members / group.size) * node, hops))
        medium = "inter_node_ring" if self.rates.hardware.inter_node_ring_gb_s else "inter_node"
        return rounds * max(inside, self._across(sent * node / members, hops, medium))

    def between(self, stages: Sequence[int], nbytes: float) -> float:
        """Each rank of a stage sends so much to its counterpart. The two directions are apart."""
        width, node = self.along("pp").stride, self.ranks_per_node
        if min(stages) * width // node == ((max(stages) + 1) * width - 1) // node:
            return self._within(nbytes, 1)
        return self._across(nbytes * min(width, node), 1)

    def to_tier(self, tier: Tier, nbytes: float) -> float:
        """Between the device and the host or, through it page by page, the node's disk."""
        link = self.rates.moving(nbytes, "host_link")
        return max(link, self.on_disk(nbytes)) if tier == "nvme" else link

    def on_disk(self, nbytes: float) -> float:
        return self.rates.moving(nbytes * self.ranks_per_node, "disk")

    def _within(self, nbytes: float, hops: int) -> float:
        return hops * self.rates.latency("intra_node") + self.rates.moving(nbytes, "intra_node")

    def _across(self, node_bytes: float, hops: int, medium: str = "inter_node") -> float:
        return hops * self.rates.latency("inter_node") + self.rates.moving(node_bytes, medium)
