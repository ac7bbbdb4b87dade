"""What each kind of model hands to `load_model`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from shardwright.compiler.models.tape import Tape


@dataclass(frozen=True, kw_only=True)
class Constructed:
    """A module fresh from its constructor, with the tape of what that did."""

    name: str
    module: nn.Module
    tape: Tape
    forward: Callable[..., object]
    weights: Path | None = None
    """Its own pretrained weights."""
    rename: Callable[[Iterable[str]], dict[str, str]] | None = None
    """From the keys of a weights file, a map of the model's names to them."""
    head: frozenset[str] = frozenset()
    """The parameters that start fresh where its weights have none of their size."""
    is_untied: bool = False
    """Whether its config says so. T5's class ties its head all the same, until weights differ."""
    tokenizer: Path | None = None
    max_positions: int | None = None
    decoder_start: int | None = None
    export_files: dict[str, bytes] = field(default_factory=dict)
    """What an export needs beside the weights."""
    warnings: tuple[str, ...] = ()
