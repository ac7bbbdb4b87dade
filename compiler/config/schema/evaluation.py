"""What is measured besides the training loss."""

from dataclasses import dataclass, field

from shardwright.compiler.config.schema.values import (
    Count,
    DataPath,
    Fraction,
)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    path: DataPath | list[DataPath] | None = None
    """Held-out data."""
    fraction: Fraction | None = None
    """The share of the training data to hold out, in place of `path`."""
    every: Count | None = None
    """Steps between evaluations."""
    batches: Count = 50
    """Batches in one evaluation."""


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    watch: list[str] = field(default_factory=list)
    """Modules whose activation and gradient norms are logged."""
    detect_nan: bool = False
    """Stop at the first operator whose result is not finite."""
