"""The update rule and its schedule."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from shardwright.compiler.config.schema.values import (
    Decay,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
)

MUON_MOMENTUM = 0.95


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    match: str
    """A pattern of parameter names."""
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """None keeps the optimizer's."""
    rule: Literal["muon", "adamw"] | None = None
    """Under `muon`, what steps these matrices. None leaves it to the compiler."""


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
    """SGD's or Muon's. Left out under Muon, it is `MUON_MOMENTUM`."""
    nesterov: bool = True
    """Whether Muon looks ahead."""
    ns_steps: Annotated[int, Range(at_least=1, below=100)] = 5
    """The steps of Muon's Newton-Schulz iteration."""
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    """Of that iteration's polynomial."""
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original"
    """How a matrix's shape scales Muon's rate."""
    muon_lr_scale: NonNegative = 1.0
    """Muon's rate over AdamW's."""
    weight_decay: NonNegative = 0.0
    """Applies to the parameters that `weight_decay_on` names."""
    weight_decay_on: Literal["matrices", "all"] = "matrices"
    """Parameters of two or more dimensions that are no stack of biases, or all."""
    schedule: Literal["constant", "linear", "cosine", "wsd", "inverse_sqrt"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: NonNegative = 0
    """Steps over which the rate rises to `lr`."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the steps, in place of `warmup_steps`."""
    round_warmup: bool = True
    """Whether `warmup_ratio` gives a whole number of steps."""
    warmup_curve: Literal["linear", "log"] = "linear"
    """How the rate rises."""
    warmup_start_lr: NonNegative = 0.0
    """The rate that the warm-up rises from."""
    warmup_start_ratio: NonNegative | None = None
    """That rate as a share of `lr`, in place of `warmup_start_lr`."""
    warmup_delay: Natural = 0
    """Steps by which the warm-up lags."""
    decay_steps: Positive | None = None
    """The step at which the rate reaches `min_lr`. None is `train.steps`."""
    decay_delay: Natural = 0
    """Steps by which the decay lags."""
    cooldown_steps: Positive | None = None
    """The length of `wsd`'s fall. None is a fifth of the steps between warm-up and end."""
    cooldown_curve: Literal["linear", "cosine", "exponential", "sqrt"] = "linear"
    """The shape of `wsd`'s fall."""
    min_lr: NonNegative = 0.0
    """The rate at the end of the decay."""
    min_lr_ratio: Fraction | None = None
    """That rate as a share of `lr`, in place of `min_lr`."""
    first_lr: NonNegative | None = None
    """The rate of step 1, in place of the schedule's."""
    count_skipped: bool = True
    """False holds the schedule still on a step that is skipped."""
    groups: list[ParameterGroup] = field(default_factory=list)
    """Other settings for some of the parameters."""
