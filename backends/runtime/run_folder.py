"""Making the run folder this job's own."""

import shutil
import time
from pathlib import Path
from typing import IO

from .errors import UsageError, writing_to
from .lock import lock_run

RESTART_SECONDS = 30
"""How long a restarted job waits for its forerunner's lock, which a file server may free late."""


def claim(run: Path, *, is_restart: bool) -> IO[str]:
    """The folder is ours until the returned file is closed."""
    deadline = time.monotonic() + RESTART_SECONDS * is_restart
    with writing_to(run):
        (run / "checkpoints").mkdir(parents=True, exist_ok=True)
        while time.monotonic() < deadline:
            try:
                return lock_run(run)
            except UsageError:
                time.sleep(0.2)
        return lock_run(run)


def mirror_model(program: Path, run: Path) -> None:
    """Copy what `export` needs besides weights, so that the run folder stands alone."""
    source, destination = program / "model", run / "model"
    if source.is_dir() and source.resolve() != destination.resolve():
        shutil.copytree(source, destination, copy_function=shutil.copyfile, dirs_exist_ok=True)
