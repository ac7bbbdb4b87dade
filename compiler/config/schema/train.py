"""The step: its batch, its precision and its loss."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from shardwright.compiler.config.schema.values import (
    Count,
    NonNegative,
    Positive,
    Range,
)


@dataclass(frozen=True, kw_only=True)
class LossScaleConfig:
    """fp16 multiplies the loss by a scale, so that small gradients do not round to zero."""

    initial: Annotated[float, Range(above=0, at_most=1e30)] = 65536.0
    """The scale at step 1."""
    dynamic: bool = True
    """False keeps the initial scale."""
    window: Count = 1000
    """The scale doubles after this many steps in a row without an overflow."""
    hysteresis: Count = 1
    """Overflows, since the scale last grew, from which each one halves it."""
    min: Positive = 1.0
    """The scale goes no lower."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: Count = 100
    """Optimizer steps."""
    epochs: Positive | None = None
    """Passes over the data, in place of `steps`."""
    seq_len: Count = 256
    """Tokens in one sample."""
    decoder_seq_len: Count | None = None
    """For `seq2seq`, the tokens in a sample's target. None is `seq_len`."""
    micro_batch: Count = 1
    """Samples in one forward on one rank."""
    global_batch: Count | None = None
    """Samples in one step over all ranks. None is dp * pp * micro_batch."""
    accumulation_steps: Count | None = None
    """Micro-batches in one step on one rank, in place of `global_batch` or `micro_batch`."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype of activations and of the weights that compute them."""
    reduce_precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype in which data-parallel ranks exchange gradients: fp32, or `precision`."""
    loss_scale: LossScaleConfig = field(default_factory=LossScaleConfig)
    grad_clip: Positive | None = 1.0
    """The largest L2 norm of the whole gradient. None turns clipping off."""
    z_loss: NonNegative = 0.0
    """Weight of the mean squared log-sum-exp of the logits, which the gradient includes."""
    balance_loss: NonNegative = 0.0
    """Weight of the experts' load-balancing loss."""
    on_nonfinite: Literal["skip", "stop", "rollback"] = "skip"
    """What to do with a step whose gradient is not finite."""
    seed: Annotated[int, Range(at_least=0, below=2**63)] = 0
    """Seeds fresh weights, the order of samples and dropout."""
