"""Checkpoints that any layout can write and any other can read.

`storage` is imported where it is used, since torch.distributed.checkpoint holds 48 MB.
"""

from .folders import find_checkpoint, list_checkpoints, open_newest, tidy_checkpoints
from .reader import RECORD, VERSION, CheckpointReader, DamagedCheckpoint
from .save import write_checkpoint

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
