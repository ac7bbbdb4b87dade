"""RUN/checkpoints/step-N/: tensors under the model's own names, and checkpoint.json beside them.

`storage` is imported where it is used, since torch.distributed.checkpoint holds 48 MB.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..boxes import whole_box
from ..errors import DiskError, UsageError
from ..mesh import Mesh
from ..stores import Piece

VERSION = 1
RECORD = "checkpoint.json"


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(
            f"checkpoint {path.name} is damaged: {cause}",
            at=str(path),
            help="restore it from a copy, or move it away",
        )


class CheckpointReader:
    """One checkpoint, written in any layout. Reading needs no process group and runs no code."""

    record: dict[str, Any]
    """The contents of checkpoint.json."""
    tensors: Mapping[str, Any]
    """Each stored tensor's metadata: its `.size` and its `.properties.dtype`."""
    weights: Mapping[str, Any]
    """The same for the model's tensors alone, in the model's order."""

    def __init__(self, path: Path) -> None:
        from .storage import read_metadata

        self.path = path = Path(path)
        try:
            self.record = json.loads((path / RECORD).read_text(encoding="utf-8"))
            if (version := self.record["version"]) != VERSION:
                raise UsageError(
                    f"the checkpoint has format {version}, but this program reads {VERSION}",
                    at=str(path),
                    help="use the release of Shardwright that wrote it",
                )
            self._metadata = read_metadata(path)
            self.tensors = self._metadata.state_dict_metadata
            self.weights = {name: self.tensors[name] for name in self.record["weights"]}
            self.step: int = self.record["step"]
        except UsageError:
            raise
        except Exception as cause:  # a broken pickle can raise nearly anything
            raise DamagedCheckpoint(path, cause) from cause

    def read(self, name: str) -> Tensor:
        """One whole tensor, on the CPU."""
        stored = self.tensors[name]
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        self.read_into([Piece(name, stored.size, [whole_box(stored.size)], tensor.view(-1))])
        return tensor

    def read_into(self, pieces: Iterable[Piece]) -> None:
        from .storage import read_pieces

        try:
            read_pieces(self.path, self._metadata, pieces)
        except DiskError:  # the fault is in where they go
            raise
        except Exception as cause:
            raise DamagedCheckpoint(self.path, cause) from cause


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's published checkpoints by step, oldest first."""
    folders = (run / "checkpoints").glob("step-*")
    steps = {int(f.name[5:]): f for f in folders if re.fullmatch(r"step-[0-9]+", f.name)}
    return dict(sorted(steps.items()))


def open_newest(run: Path) -> tuple[CheckpointReader | None, list[DamagedCheckpoint]]:
    """The newest whole checkpoint, and what is wrong with any newer ones.

    A run with nothing but damaged checkpoints is an error: it must not pass for a new run.
    """
    damaged: list[DamagedCheckpoint] = []
    for path in reversed(list_checkpoints(run).values()):
        try:
            return CheckpointReader(path), damaged
        except DamagedCheckpoint as error:
            damaged.append(error)
    if damaged:
        raise damaged[0]
    return None, []


def find_checkpoint(run: Path, step: int | None = None) -> Path:
    """The folder of a run's checkpoint at `step`, or of its newest whole one."""
    run = Path(run)
    saved = list_checkpoints(run)
    if step is None:
        newest, damaged = open_newest(run)
        for error in damaged:
            print(f"warning: {error.message}; passing over it", file=sys.stderr)
        if newest:
            return newest.path
    elif step in saved:
        return saved[step]
    elif saved:
        raise UsageError(
            f"the run has no checkpoint at step {step}",
            at=str(run),
            help="the saved steps are " + ", ".join(map(str, saved)),
        )
    raise UsageError(
        "the folder holds no checkpoint" if run.is_dir() else "there is no such run folder",
        at=str(run),
        help="name the folder that train.py wrote to: OUT/run, unless it was given --run-dir",
    )


def write_checkpoint(
    mesh: Mesh, run: Path, pieces: Iterable[Piece], record: Mapping[str, Any], *, keep: int
) -> None:
    """Called by all ranks. The folder gets its name once it is whole; only then do old ones go."""
    from .storage import write_pieces

    final = run / "checkpoints" / f"step-{record['step']}"
    partial = _partial(final)
    try:
        write_pieces(partial, pieces, alone=mesh.size == 1)
        with mesh.together():
            if mesh.rank == 0:
                _publish(partial, final, record)
                for old in list(list_checkpoints(run).values())[:-keep]:
                    shutil.rmtree(old.rename(_partial(old)))
    except DiskError:
        shutil.rmtree(partial, ignore_errors=True)  # it may be what fills the disk
        raise


def _publish(partial: Path, final: Path, record: Mapping[str, Any]) -> None:
    from .storage import unwritable

    try:
        with (partial / RECORD).open("w", encoding="utf-8") as file:
            json.dump({"version": VERSION, **record}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(final)
    except OSError as error:
        raise unwritable(partial, error) from None


def tidy_checkpoints(run: Path, step: int) -> None:
    """Make way for a run that goes on from `step`: drop unfinished saves, rename damaged ones."""
    for partial in (run / "checkpoints").glob(_partial(Path("step-*")).name):
        shutil.rmtree(partial)
    for later, path in list_checkpoints(run).items():
        if later > step:
            aside = path.with_name(f"{path.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
