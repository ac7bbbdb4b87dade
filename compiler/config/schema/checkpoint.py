"""When a run saves, and what it starts from."""

from dataclasses import dataclass

from shardwright.compiler.config.schema.values import Count, InputPath, Positive


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Count | None = None
    """Steps between checkpoints. One is always saved when the run stops."""
    every_minutes: Positive | None = None
    """Minutes between checkpoints."""
    keep: Count = 3
    """How many of the newest checkpoints stay on disk."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this step are never deleted."""
    keep_best: bool = False
    """The checkpoint with the lowest evaluation loss is never deleted."""
    load: InputPath | None = None
    """Resume from this checkpoint."""
    init_from: InputPath | None = None
    """Start at step 0 from this checkpoint's weights."""
