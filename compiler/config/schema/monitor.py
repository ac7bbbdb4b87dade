"""What a run reports about itself, and how it meets its faults."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from shardwright.compiler.config.schema.values import Count, Natural, Positive, Range

StopSignal = Literal["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP"]


@dataclass(frozen=True, kw_only=True)
class MonitorConfig:
    peak_tflops: Positive | None = None
    """One device's dense peak in the training precision. None is the GPU's, if it is known."""
    tensorboard: bool | None = None
    """Whether to write TensorBoard's events. None writes them where it is installed."""
    wandb: str | None = None
    """The Weights & Biases project to log to."""
    profile_steps: list[Count] = field(default_factory=list)
    """Steps to trace with torch.profiler."""
    profile_ranks: list[Natural] = field(default_factory=list)
    """The ranks that trace them. Empty is the first rank of each pipeline stage."""
    drift_every: Count | None = 1000
    """Steps between comparisons of the replicas' weights."""
    drift_tolerance: Positive = 1e-6
    """The relative distance above which replicas have drifted."""
    on_drift: Literal["warn", "stop"] = "warn"


@dataclass(frozen=True, kw_only=True)
class FaultsConfig:
    stop_signals: list[StopSignal] = field(default_factory=lambda: ["SIGTERM", "SIGINT", "SIGUSR1"])
    """The signals on which a run saves and stops."""
    hang_minutes: Annotated[float, Range(above=0, at_most=10_000)] | None = 30.0
    """How long a rank may stay at one instruction."""
    on_spike: Literal["warn", "rollback"] = "warn"
    spike_sigmas: Positive | None = 6.0
    """A loss is high if it is this many deviations above the recent median. None never is."""
    spike_steps: Count = 3
    """High losses in a row that make a spike."""
    spike_window: Annotated[int, Range(at_least=2, at_most=10_000)] = 100
    """How many steps count as recent."""
    rollback_margin: Natural = 10
    """Steps before the first bad one whose batches a rollback skips too."""
    max_rollbacks: Count = 3
    """Rollbacks within `spike_window` steps, after which the next fault ends the run."""
