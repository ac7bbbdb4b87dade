"""Checkpoints that any layout can write and any other can read."""

from .folders import (
    RECORD,
    VERSION,
    CheckpointReader,
    DamagedCheckpoint,
    find_checkpoint,
    list_checkpoints,
    open_newest,
    tidy_checkpoints,
    write_checkpoint,
)

__all__ = [
    "RECORD",
    "VERSION",
    "CheckpointReader",
    "DamagedCheckpoint",
    "find_checkpoint",
    "list_checkpoints",
    "open_newest",
    "tidy_checkpoints",
    "write_checkpoint",
]
