"""What is measured besides the training loss."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from shardwright.compiler.config.schema.values import Count, DataPath, Range


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    path: DataPath | list[DataPath] | None = None
    """Held-out data."""
    fraction: Annotated[float, Range(above=0, below=1)] | None = None
    """The share of the training data to hold out, in place of `path`."""
    dataset: dict[str, Any] | None = None
    """A Dataset to evaluate on, in place of `path`, named as `data.dataset` is."""
    every: Count | None = None
    """Steps between evaluations. The last step always has one."""
    batches: Count = 50
    """The most batches in one evaluation."""

    @property
    def has_data(self) -> bool:
        return (self.path, self.fraction, self.dataset) != (None, None, None)


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    watch: list[str] = field(default_factory=list)
    """Modules whose activation and gradient norms are logged."""
    detect_nan: bool = False
    """Stop at the first operator whose result is not finite."""
