"""One rank's offload file."""

import errno
import fcntl
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from .errors import DiskError, UsageError

BLOCK = 4096
"""Direct I/O takes whole blocks, in the file and in memory."""


class Disk:
    """The file has no name, so runs can share a folder and even a killed one leaves nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UsageError(
                f"cannot write to the offload folder: {error.strerror}",
                at=str(folder),
                help="pass memory.offload.path=FOLDER with a folder on a local disk",
            ) from None
        self.descriptor = self._file.fileno()
        self.is_direct = _bypass_page_cache(self.descriptor)

    def reserve(self, size: int) -> int:
        """The offset of `size` bytes. They read as zeros unless they were given back before."""
        size = whole_blocks(size)
        if self._free[size]:
            return self._free[size].pop()
        offset, self._size = self._size, self._size + size
        with self._failing(f"grow the offload file to {self._size:,} bytes"):
            if size and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, offset, size)
            else:
                self._file.truncate(self._size)
        return offset

    def give_back(self, offset: int, size: int) -> None:
        self._free[whole_blocks(size)].append(offset)

    def read(self, offset: int, buffer: Tensor) -> None:
        """Fill a host tensor of bytes."""
        left = buffer.numpy().data
        with self._failing("read the offload file"):
            while left:
                count = os.preadv(self.descriptor, [left], offset + len(buffer) - len(left))
                if not count:
                    raise OSError(errno.EIO, f"it ends {len(left):,} bytes early")
                left = left[count:]
            self._forget(offset, len(buffer))

    def write(self, offset: int, buffer: Tensor) -> None:
        left = buffer.numpy().data
        with self._failing("write the offload file"):
            while left:
                left = left[os.pwrite(self.descriptor, left, offset + len(buffer) - len(left)) :]
            self._forget(offset, len(buffer))

    def close(self) -> None:
        self._file.close()

    def _forget(self, offset: int, size: int) -> None:
        if not self.is_direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def _failing(self, task: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(
                f"cannot {task}: {error.strerror}",
                at=str(self._folder),
                note="the checkpoints are untouched, and the run goes on from the last one",
                help="free that disk or check it, or pass memory.offload.path=FOLDER for another",
            ) from None


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _bypass_page_cache(descriptor: int) -> bool:
    """Cached pages would push everything else out of memory. Some file systems insist on them."""
    with suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
        return True
    return False
