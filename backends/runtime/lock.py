"""One job at a time in a run folder. The system frees the lock however its holder ends."""

import fcntl
import sys
from pathlib import Path
from typing import IO

from .errors import UsageError


def lock_run(folder: Path) -> IO[str]:
    """The folder is ours until the returned file is closed."""
    file = (folder / ".lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UsageError(
            "another job is training in this run folder",
            at=str(folder),
            help="stop that job, or pass another --run-dir",
        ) from None
    except OSError as error:  # Some network file systems have no locks.
        print(f"warning: cannot lock {folder} against a second job: {error}", file=sys.stderr)
    return file
