"""Writing that outlasts a kill or a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import DiskError


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """The file gets its name once all of it is on the disk."""
    unfinished = partial_name(path)
    with unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def write_file(path: Path, content: bytes) -> None:
    with new_file(path) as file:
        file.write(content)


def sync_folder(folder: Path) -> None:
    """Put its list of names on the disk. Some network file systems refuse, and need not."""
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):
        os.fsync(descriptor)
    os.close(descriptor)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"cannot write the checkpoint: {error.strerror or error}",
            at=str(folder.parent),
            note="the earlier checkpoints are untouched, and the run goes on from the last one",
            help="free that disk, or lower checkpoint.keep",
        ) from None
