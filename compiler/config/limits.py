"""Bounds on input, far above real use. They turn a slip into a refusal instead of a long wait."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from shardwright.ir.diagnostics import UserError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str

    def error(self, subject: str, **details: Any) -> UserError:
        """`details` are those of a `UserError`."""
        return UserError(f"{subject} is over the limit of {self.most:,} {self.unit}", **details)


FILE_BYTES = Limit(4 * 2**20, "bytes")
VALUES = Limit(100_000, "values")
NESTING = Limit(64, "levels of nesting")
RUNS = Limit(4096, "runs")
LAYERS = Limit(4096, "layers")
MEMBERS = Limit(200_000, "modules and parameters")
CHOICES = Limit(32_768, "choices")
RANKS = Limit(2**20, "ranks")
MICRO_BATCHES = Limit(2**16, "micro-batches")
TOKENS = Limit(2**28, "tokens")


def nesting(text: str) -> int:
    """How deep its brackets go."""
    return max(accumulate((c in "([{") - (c in ")]}") for c in text), default=0)


def read_limited(path: Path, shown: str, key: str | None = None) -> bytes:
    """A config or a .sw file. What is too large, such as data named by mistake, is not read."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES.most + 1)
    except OSError as error:
        raise UserError(f"cannot read {shown}: {error.strerror}", key=key) from None
    if len(data) > FILE_BYTES.most:
        raise FILE_BYTES.error(shown, key=key, help="check that this is the file that you meant")
    return data
