"""What is trained on."""

from dataclasses import dataclass
from typing import Any, Literal

from shardwright.compiler.config.schema.values import DataPath, PathOrName


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    path: DataPath | list[DataPath] | None = None
    """Token or text files. None is a built-in text."""
    dataset: dict[str, Any] | None = None
    """The user's torch Dataset: its import path under `_target_`, and its keyword arguments."""
    tokenizer: PathOrName | None = None
    """A hub name or a folder. None is the model's tokenizer."""
    shuffle: bool = True
    """False reads the samples in order."""
    pack: bool = True
    """False puts one padded document in each sample."""
    mask_documents: bool = False
    """Packed documents do not attend to each other."""
    overlong: Literal["split", "truncate", "drop"] = "split"
    """What becomes of a document that is longer than a sample."""
