"""How the work is laid out over devices and memory."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from shardwright.compiler.config.schema.values import (
    Count,
    Natural,
    OffloadTarget,
    OutputPath,
    Range,
    Size,
)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """The job has dp * tp * pp * cp ranks."""

    dp: Count = 1
    """Data-parallel replicas."""
    tp: Count = 1
    """Ranks that share each layer's matrices."""
    pp: Count = 1
    """Pipeline stages."""
    cp: Count = 1
    """Ranks that share each sequence."""
    ep: Count = 1
    """Ranks that share each layer's experts; divides `dp`."""
    zero: Literal[0, 1, 2, 3] = 0
    """What is sharded over dp: 1 the optimizer's state, 2 gradients too, 3 weights too."""
    zero_group: Count | None = None
    """Shard within this many ranks and replicate across the rest."""
    keep_whole: Natural | None = None
    """Parameters of at most this many elements stay whole under ZeRO-2 and ZeRO-3."""
    prefetch: Natural = 1
    """How many layers ahead weights are gathered or loaded. 0 overlaps nothing."""
    sequence: bool = False
    """Sequence parallelism within tp."""
    schedule: Literal[
        "gpipe", "1f1b", "eager_1f1b", "interleaved", "eager_interleaved", "zero_bubble", "zbv"
    ] = "1f1b"
    """The order of micro-batches in the pipeline."""
    chunks: Count = 1
    """Model chunks on each pipeline rank. Left out, it is 2 if interleaved, and for `zbv`."""
    auto: bool = False
    """Let the planner choose what is not set."""


@dataclass(frozen=True, kw_only=True)
class OffloadConfig:
    optimizer: OffloadTarget = "none"
    """Where the optimizer's state lives."""
    params: OffloadTarget = "none"
    """Where weights wait between uses."""
    activations: OffloadTarget = "none"
    """Where saved activations wait for the backward."""
    path: OutputPath | None = None
    """The folder that `nvme` writes to."""


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    recompute: Literal["none", "selective", "full", "auto"] = "none"
    """Which activations are computed again in the backward instead of being kept."""
    loss_chunk: Natural | None = None
    """Positions whose logits exist at a time. 0 is all; None lets the compiler choose."""
    budget: Size | None = None
    """The most memory that one device may use, such as 70GiB."""
    host_budget: Size | None = None
    """The same for each node."""
    expert_load: Annotated[float, Range(at_least=1)] | None = None
    """The even shares of rows that the plan allows a rank's experts. None is the worst routing."""
    offload: OffloadConfig = field(default_factory=OffloadConfig)


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    attention: Literal["fused", "math"] = "fused"
    """The device's fused kernel, or plain matmuls and a softmax."""
    tf32: bool = False
    """A GPU rounds the operands of fp32 matmuls to 10 bits of mantissa, for its tensor cores."""
    matmul: Literal["auto", "torch"] = "auto"
    """The fastest kernel known for the device, or always torch's."""
    compile: bool = False
    """Run each block through `torch.compile`."""
