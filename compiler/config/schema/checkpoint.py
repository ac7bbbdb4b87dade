"""When a run saves, and what it starts from."""

from dataclasses import dataclass

from shardwright.compiler.config.schema.values import Count, OutputPath, Positive


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Count | None = None
    """Steps between checkpoints. One is always saved when the run stops."""
    every_minutes: Positive | None = None
    """Minutes between checkpoints."""
    background: bool = True
    """Periodic saves are written from a copy in host memory, while training goes on."""
    keep: Count = 3
    """How many of the newest checkpoints stay on disk."""
    keep_every: Count | None = None
    """A checkpoint is saved at each multiple of this step, and never deleted."""
    keep_best: bool = False
    """The step with the lowest evaluation loss so far is saved, and kept."""
    load: OutputPath | None = None
    """Resume from this checkpoint. Checked at launch: once a run has started, it may be gone."""
    init_from: OutputPath | None = None
    """Start at step 0 from this checkpoint's weights."""
