"""RUN/checkpoints/: which steps it holds, and which of them stay."""

import itertools
import json
import re
import shutil
import sys
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .files import partial_name, sync_folder
from .reader import RECORD, CheckpointReader, DamagedCheckpoint


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's published checkpoints by step, oldest first."""
    folders = (run / "checkpoints").glob("step-*")
    steps = {int(f.name[5:]): f for f in folders if re.fullmatch(r"step-[0-9]+", f.name)}
    return dict(sorted(steps.items()))


def run_folder(path: Path) -> Path:
    """A program's folder stands for the run in its default place."""
    is_program = (path / "train.py").is_file() and not (path / "checkpoints").is_dir()
    return path / "run" if is_program else path


def open_newest(run: Path) -> tuple[CheckpointReader | None, list[DamagedCheckpoint]]:
    """The newest checkpoint whose weights are whole, and what is wrong with any newer ones.

    A run with nothing but damaged checkpoints is an error: it must not pass for a new run.
    """
    damaged: list[DamagedCheckpoint] = []
    for path in reversed(list_checkpoints(run).values()):
        try:
            reader = CheckpointReader(path)
            reader.verify(reader.weights)
            return reader, damaged
        except DamagedCheckpoint as error:
            damaged.append(error)
    if damaged:
        raise damaged[0]
    return None, []


def open_checkpoint(run: Path, step: int | None = None) -> CheckpointReader:
    """A run's checkpoint at `step`, or its newest whole one."""
    if step is not None:
        return CheckpointReader(find_checkpoint(run, step))
    newest, damaged = open_newest(run)
    for error in damaged:
        print(f"warning: {error.message}; passing over it", file=sys.stderr)
    if newest is None:
        raise _no_checkpoint(run)
    return newest


def find_checkpoint(run: Path, step: int | None = None) -> Path:
    """The folder of a run's checkpoint at `step`, or of its newest whole one."""
    run = Path(run)
    if step is None:
        return open_checkpoint(run).path
    if not (saved := list_checkpoints(run)):
        raise _no_checkpoint(run)
    if step not in saved:
        raise UsageError(
            f"the run has no checkpoint at step {step}",
            at=str(run),
            help="the saved steps are " + ", ".join(map(str, saved)),
        )
    return saved[step]


def _no_checkpoint(run: Path) -> UsageError:
    return UsageError(
        "the folder holds no checkpoint" if run.is_dir() else "there is no such run folder",
        at=str(run),
        help="name the folder that train.py wrote to: OUT/run, unless it was given --run-dir",
    )


def read_records(run: Path) -> dict[int, dict[str, Any]]:
    """The record of each of a run's checkpoints, unchecked. A damaged one's is empty."""
    records: dict[int, dict[str, Any]] = {}
    for step, path in list_checkpoints(run).items():
        records[step] = {}
        with suppress(OSError, ValueError, TypeError):
            records[step] |= json.loads((path / RECORD).read_bytes())
    return records


def best_checkpoints(run: Path) -> dict[str, tuple[float, int]]:
    """For each held-out set, the lowest evaluation loss that a checkpoint records, and its step."""
    best: dict[str, tuple[float, int]] = {}
    for step, record in read_records(run).items():
        if isinstance(loss := record.get("eval_loss"), int | float):
            held_out = str(record.get("held_out"))
            best[held_out] = min((loss, step), best.get(held_out, (loss, step)))
    return best


@dataclass(frozen=True)
class Retention:
    """The `checkpoint` settings of the same names."""

    keep: int
    keep_every: int | None = None
    keep_best: bool = False

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every and step % self.keep_every == 0)

    def prune(self, run: Path) -> None:
        kept = {step for step, record in read_records(run).items() if record.get("is_milestone")}
        kept |= {step for _, step in best_checkpoints(run).values() if self.keep_best}
        for step, path in list(list_checkpoints(run).items())[: -self.keep]:
            if not (step in kept or self.is_milestone(step)):
                _remove(path.rename(partial_name(path)))  # a kill leaves no half under its name


def tidy_checkpoints(run: Path, step: int, damaged: Container[int] | None = None) -> None:
    """Make way for a run that goes on from `step`: drop unfinished saves, set later ones aside.

    `damaged` are the steps to label so; by default, all later ones.
    """
    for partial in (run / "checkpoints").glob(partial_name(Path("step-*")).name):
        _remove(partial)
    for later, path in reversed(list_checkpoints(run).items()):
        if later > step:
            label = "damaged" if damaged is None or later in damaged else "abandoned"
            numbered = (f"{label}-{number}" for number in itertools.count(2))
            names = (path.with_suffix(f".{end}") for end in itertools.chain([label], numbered))
            path.rename(next(name for name in names if not name.exists()))
            sync_folder(path.parent)


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)
