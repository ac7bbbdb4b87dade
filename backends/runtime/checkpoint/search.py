"""All ranks together look for a whole checkpoint, and all reach the same verdict on each."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UsageError, writing_to
from ..mesh import Mesh
from . import save
from .folders import checkpoint_path, list_checkpoints
from .reader import CheckpointReader, DamagedCheckpoint


@dataclass
class Search:
    """Each rank checks a part of a checkpoint's bytes, before any rank loads from it."""

    mesh: Mesh
    mend_frozen: Callable[[Path], bool]
    """All ranks call it. Returns whether it has rebuilt a checkpoint's frozen weights."""
    damaged: dict[int, DamagedCheckpoint] = field(default_factory=dict)
    """Those that were passed over, by step."""

    def open(self, path: Path, *, weights_only: bool = False) -> CheckpointReader:
        with self.mesh.together():
            if not path.is_dir():
                raise _not_shared(f"rank {self.mesh.rank} cannot see {path.name}", path.parent)
        try:
            return self._verified(path, weights_only)
        except DamagedCheckpoint as error:
            if not (error.is_in_frozen and self.mend_frozen(path)):
                raise
            self.mesh.print(f"warning: {error.message}; it has been rebuilt")
        return self._verified(path, weights_only)

    def newest(
        self, run: Path, at_most: float = math.inf, *, weights_only: bool = False
    ) -> CheckpointReader | None:
        steps = list_checkpoints(run)
        while (step := self.mesh.max(max((s for s in steps if s <= at_most), default=-1))) >= 0:
            try:
                path = steps.get(step, checkpoint_path(run, step))
                return self.open(path, weights_only=weights_only)
            except DamagedCheckpoint as error:
                self.mesh.print(f"warning: {error.message}; passing over it")
                self.damaged[step], at_most = error, step - 1
        return None

    def _verified(self, path: Path, weights_only: bool) -> CheckpointReader:
        with self.mesh.together():
            reader = CheckpointReader(path)
            names = reader.weights if weights_only else reader.tensors
            reader.verify(names, self.mesh.rank, self.mesh.size)
        return reader


def check_shared(mesh: Mesh, run: Path) -> None:
    """Find out now, and not at the first save, if some rank has another folder of this name."""
    if mesh.size == 1:
        return
    mark = run / f".seen-{mesh.max(secrets.randbits(62))}"
    with mesh.together():
        if mesh.rank == 0:
            with writing_to(run):
                for old in run.glob(".seen-*"):
                    old.unlink()
                mark.touch()
    deadline = time.monotonic() + save.VISIBLE_WITHIN
    with mesh.together():
        while not mark.exists():
            if time.monotonic() > deadline:
                raise _not_shared(f"rank {mesh.rank} does not see what rank 0 writes", run)
            time.sleep(0.1)
    if mesh.rank == 0:
        mark.unlink()


def _not_shared(message: str, folder: Path) -> UsageError:
    return UsageError(message, at=str(folder), help="use a folder that all machines share")
