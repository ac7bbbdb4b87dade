"""The update rule and its schedule."""

from dataclasses import dataclass, field
from typing import Literal

from shardwright.compiler.config.schema.values import (
    Count,
    Decay,
    Fraction,
    Natural,
    NonNegative,
    Positive,
)


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    match: str
    """A pattern of parameter names."""
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """None keeps the optimizer's."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd", "muon"] = "adamw"
    """The update rule."""
    lr: NonNegative = 3.0e-4
    """The peak learning rate."""
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    """Adam's decay rates for the mean and the square of the gradient."""
    eps: Positive = 1.0e-8
    """Added to Adam's denominator."""
    momentum: Decay = 0.0
    """SGD's momentum."""
    weight_decay: NonNegative = 0.0
    """Applies to parameters of two or more dimensions."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises to `lr`."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the steps, in place of `warmup_steps`."""
    decay_steps: Count | None = None
    """The step at which the rate reaches `min_lr`. None is `train.steps`."""
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""
    groups: list[ParameterGroup] = field(default_factory=list)
    """Other settings for some of the parameters."""
