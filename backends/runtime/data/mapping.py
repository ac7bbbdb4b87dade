"""Files as arrays of bytes. Nothing is read until it is used."""

import errno
import hashlib
import mmap
import resource
from pathlib import Path

import numpy as np

from ..errors import UsageError

_HUGE_PAGE = 2**21
"""The most that the system maps when one byte is touched."""


def map_bytes(path: Path) -> np.ndarray:
    try:
        if path.stat().st_size == 0:
            raise UsageError("the data file is empty", at=str(path), help="check what wrote it")
        return np.asarray(np.memmap(path, np.uint8, mode="r"))
    except OSError as error:
        if error.errno == errno.EMFILE and _allow_more_files():
            return map_bytes(path)
        raise unreadable(path, error) from None


def _allow_more_files() -> bool:
    """Each map keeps its file open, and a corpus may have more shards than the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * soft if hard == resource.RLIM_INFINITY else min(2 * soft, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted > soft


def read(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A copy of a slice. The pages that it came from do not stay in the process's memory."""
    copy = values[start:stop].copy()
    release(values[start:stop])
    return copy


def release(values: np.ndarray) -> None:
    """Unmap the pages under a part of a file. The system's cache keeps them while it has room."""
    whole = values
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole.base, mmap.mmap) and whole.nbytes > _HUGE_PAGE and values.size:
        offset = values.ctypes.data - whole.ctypes.data
        first = max(offset // _HUGE_PAGE - 1, 0) * _HUGE_PAGE
        whole.base.madvise(mmap.MADV_DONTNEED, first, offset - first + values.nbytes + _HUGE_PAGE)


def excerpts(values: np.ndarray, count: int, length: int) -> bytes:
    """Evenly spaced runs of `values`, the same in whatever type they are stored."""
    starts = (len(values) * excerpt // count for excerpt in range(count))
    return b"".join(read(values, start, start + length).astype("<u4").tobytes() for start in starts)


def signature(tokens: np.ndarray) -> bytes:
    """16 bytes that tie a file to the tokens that it describes."""
    return hashlib.sha256(b"%d" % len(tokens) + excerpts(tokens, 16, 256)).digest()[:16]


def unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot read the data: {error.strerror or error}",
        at=str(path),
        help="name a file, a Megatron prefix, or a pattern such as `shards/*.bin`",
    )


def damaged(path: Path, problem: str) -> UsageError:
    return UsageError(
        problem, at=str(path), help="it was cut short or holds something else; write it again"
    )
