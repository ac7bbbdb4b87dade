"""The kinds of value that keys take."""

import enum
from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True, kw_only=True)
class Range:
    """Bounds on a number."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


class PathKind(enum.Enum):
    """Marks text that names a file or a folder. It is made absolute when the config is read."""

    INPUT = enum.auto()
    """Must exist."""
    INPUT_OR_NAME = enum.auto()
    """A path if it exists or is spelled like one; otherwise a hub name or a shipped name."""
    PREFIX = enum.auto()
    """A path or the start of one: whoever opens it checks that it is there."""
    OUTPUT = enum.auto()
    """Need not exist."""


class Bytes:
    """Marks text that `sizes.parse_size` reads. It stays as the user wrote it."""


Count = Annotated[int, Range(at_least=1)]
Natural = Annotated[int, Range(at_least=0)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]
Decay = Annotated[float, Range(at_least=0, below=1)]
InputPath = Annotated[str, PathKind.INPUT]
PathOrName = Annotated[str, PathKind.INPUT_OR_NAME]
DataPath = Annotated[str, PathKind.PREFIX]
OutputPath = Annotated[str, PathKind.OUTPUT]
Size = Annotated[str, Bytes()]
OffloadTarget = Literal["none", "cpu", "nvme"]
