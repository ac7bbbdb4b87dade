"""The layout to compile for: everything the passes are told, with patterns resolved to modules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from shardwright.ir.diagnostics import Location

SplitKind = Literal["column", "row", "none"]
DeviceKind = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16", "fp16"]
Tier = Literal["none", "cpu", "nvme"]
"""Where something waits while it is not in use: on the device, on the host, or on disk."""

DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

ANY_CHUNKS = ("interleaved", "eager_interleaved")
"""The schedules that take any number of chunks on a stage."""
DEFAULT_CHUNKS = {**dict.fromkeys(ANY_CHUNKS, 2), "zbv": 2}
"""The schedules that put several chunks on a stage."""


DP_CP = "dp_cp"
"""The dp and cp axes as one line: the ranks that have the same weights and other tokens."""
EXPERT_DP = "expert_dp"
"""Those of them that also have the same experts: in each group of ep, the cp ranks of one."""


@dataclass(frozen=True)
class Mesh:
    """Named axes, outermost first: ranks that differ on the last axis alone are neighbours."""

    axes: tuple[tuple[str, int], ...] = ()
    ep: int = 1
    """So many neighbours along dp share the experts. This axis adds no ranks."""

    @classmethod
    def of(cls, *, dp: int = 1, tp: int = 1, pp: int = 1, cp: int = 1, ep: int = 1) -> "Mesh":
        return cls((("pp", pp), ("dp", dp), *[("cp", cp)] * (cp > 1), ("tp", tp)), ep)

    def size(self, axis: str) -> int:
        if axis == DP_CP:
            return self.size("dp") * self.size("cp")
        if axis == EXPERT_DP:
            return self.size(DP_CP) // self.ep
        return dict(self.sizes).get(axis, 1)

    def stride(self, axis: str) -> int:
        """How far apart the ranks are that are neighbours along an axis, on average."""
        if axis == EXPERT_DP:
            return self.stride(DP_CP) * self.ep
        if axis == DP_CP:
            return self.stride("dp") // self.size("cp")
        names, axis = [name for name, _ in self.axes], "dp" if axis == "ep" else axis
        return math.prod(map(self.size, names[names.index(axis) + 1 :])) if axis in names else 1

    def offset(self, axis: str, index: int) -> int:
        """How far the rank at this index of a line is from its first."""
        if axis == EXPERT_DP:
            group, within = divmod(index, self.size("cp"))
            return group * self.ep * self.stride("dp") + within * self.stride(DP_CP)
        return index * self.stride(axis)

    @property
    def sizes(self) -> tuple[tuple[str, int], ...]:
        """The axes, and `ep` if it is used."""
        return (*self.axes, ("ep", self.ep)) if self.ep > 1 else self.axes

    @property
    def data_axis(self) -> str:
        """That over which gradients are summed, and over which ZeRO shards."""
        return DP_CP if self.size("cp") > 1 else "dp"

    @property
    def data_ranks(self) -> int:
        return self.size(DP_CP)

    @property
    def world_size(self) -> int:
        return math.prod(size for _, size in self.axes)


@dataclass(frozen=True)
class Offload:
    optimizer: Tier = "none"
    """Gradient sums, master weights and moments. Once offloaded, they are stepped on the host."""
    params: Tier = "none"
    activations: Tier = "none"


@dataclass(frozen=True)
class Muon:
    steps: int = 5
    """Of the Newton-Schulz iteration."""
    by_module: Mapping[str, bool] = field(default_factory=dict)
    """Whether Muon steps a matrix, by its name, as statements say. A pass decides the others."""
    by_group: Mapping[str, bool] = field(default_factory=dict)
    """The same from the optimizer's groups, which win."""
    vectors: frozenset[str] = frozenset()
    """Stacks of biases, which only have the shape of a matrix."""


@dataclass(frozen=True, kw_only=True)
class Strategy:
    mesh: Mesh = field(default_factory=Mesh.of)
    zero: int = 0
    zero_stages: Mapping[str, int] = field(default_factory=dict)
    """Module path to the ZeRO stage of its parameters, in place of `zero`. The deepest one wins."""
    zero_group: int | None = None
    """The ranks that share one copy of what ZeRO shards. None is all of dp."""
    keep_whole: int | None = None
    """The most elements of a parameter that stays at ZeRO-1. None: buckets of vectors alone."""
    prefetch: int = 1
    """By how many calls a transfer may run ahead of the compute that needs it."""
    offload: Offload = Offload()
    precision: Precision = "fp32"
    reduce_precision: Precision = "fp32"
    """That in which gradients travel between data-parallel ranks."""
    schedule: str = "1f1b"
    chunks: int = 1
    """Model chunks on each pipeline rank."""
    micro_batches: int = 1
    """Micro-batches that one rank runs in a step."""
    sequence: bool = False
    attention: Literal["fused", "math"] = "fused"
    matmul: Literal["auto", "torch"] = "auto"
    tf32: bool = False
    """It changes no pass, only the price of a GPU's fp32 matmuls."""
    mask_documents: bool = False
    z_loss: float = 0.0
    balance_loss: float = 0.0
    splits: Mapping[str, SplitKind] = field(default_factory=dict)
    """Module path to its tensor-parallel split. The tensor pass decides the modules left out."""
    cuts: tuple[str, ...] | None = None
    """The module that starts each chunk after the first. None asks for balanced cuts."""
    recompute: tuple[str, ...] | Literal["full"] = ()
    """Modules whose activations are computed again in the backward, or every layer."""
    selective: tuple[str, ...] | Literal["full"] = ()
    """The same for cheap or large activations alone. `recompute` wins where both name a module."""
    auto_recompute: bool = False
    """Add the least recompute that meets `budget`."""
    loss_chunk: int | None = None
    """Positions whose logits exist at a time. 0 is all of them; None leaves it to the driver."""
    expert_load: float | None = None
    """The even shares of rows that the plan allows a rank's experts. None is the worst routing."""
    device: DeviceKind = "cpu"
    """The device whose kernels the memory plan assumes."""
    moments: int = 2
    """The tensors that the optimizer keeps for each parameter. Muon's matrices have one."""
    muon: Muon | None = None
    budget: int | None = None
    """Bytes on each device."""
    budget_is_implied: bool = False
    """It follows from the device's size, so it is a limit to meet and not room to spend."""
    host_budget: int | None = None
    """Bytes on each node of `devices_per_node` ranks."""
    devices_per_node: int = 8
    evaluates: bool = False
    """Add a forward-only program, for the loss on held-out data."""
    watch: tuple[str, ...] = ()
    """Modules whose norms are logged. The trace must have their outputs marked."""
    detect_nan: bool = False
    rules: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The sharding rules of the user's own operators."""
    origins: Mapping[tuple[str, str], Location] = field(default_factory=dict, compare=False)
    """Where the user wrote each ("split" | "cut" | "recompute", module path), for errors."""
    background_saves: bool = False
    """Checkpoints are written from a copy in host memory, which the plan must count."""
