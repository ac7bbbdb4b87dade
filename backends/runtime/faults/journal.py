"""RUN/rollbacks.json: each rollback, written down before it is carried out."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..checkpoint.files import write_file
from ..errors import UsageError, writing_to

JOURNAL = "rollbacks.json"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Rollback:
    cause: str
    automatic: bool
    step: int
    """The last step that was taken before it."""
    checkpoint: int
    """The step that it went back to."""
    skip_from: int
    skip_to: int
    """The loader's positions, in samples, between which nothing is trained on."""
    samples: Any
    """Identifies the data that those positions count in."""


def read_journal(path: Path) -> list[Rollback]:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["version"]) != VERSION:
            raise UsageError(
                f"the list of rollbacks has format {version}, but this program reads {VERSION}",
                at=str(path),
                help="use the release of Shardwright that wrote it",
            )
        rollbacks = [Rollback(**entry) for entry in content["rollbacks"]]
        for each in rollbacks:
            numbers = each.step, each.checkpoint, each.skip_from, each.skip_to
            if not all(type(number) is int and number >= 0 for number in numbers):
                raise ValueError("steps and positions must be whole numbers")
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"the list of rollbacks is damaged: {error}",
            at=str(path),
            help="delete it; the rollbacks from before the newest checkpoint still hold",
        ) from None
    return rollbacks


def write_journal(path: Path, rollbacks: Sequence[Rollback]) -> None:
    content = {"version": VERSION, "rollbacks": [*map(asdict, rollbacks)]}
    with writing_to(path.parent):
        write_file(path, json.dumps(content, indent=1).encode())
