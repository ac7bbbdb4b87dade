"""Megatron-LM's `.idx`, which says where each document lies in the `.bin` beside it.

After the header come each sequence's length in tokens (int32), its offset in bytes (int64), and
the first sequence of each document and then their number (int64).
"""

import bisect
import struct
from pathlib import Path

import numpy as np

from ..errors import UsageError
from .mapping import damaged, map_bytes, read, release

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, the type's code, sequences, and documents plus one."""
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Index:
    def __init__(self, path: Path) -> None:
        data = self._data = map_bytes(path)
        self.dtype, sequences, boundaries = _read_header(path, data)
        ends = np.cumsum([HEADER.size, 4 * sequences, 8 * sequences, 8 * boundaries], dtype=object)
        if len(data) not in (ends[-1], ends[-1] + sequences):  # Multimodal data adds a byte each.
            raise damaged(path, f"the index has {len(data):,} bytes, but should have {ends[-1]:,}")
        if sequences == 0:
            raise UsageError("the index lists no tokens", at=str(path), help="check what wrote it")
        lengths = data[ends[0] : ends[1]].view("<i4")
        self._offsets = data[ends[1] : ends[2]].view("<i8")
        self._firsts: np.ndarray | None = data[ends[2] : ends[3]].view("<i8")
        if boundaries == 0 or self._firsts[-1] != sequences:
            self._firsts = None  # Its writer ended no documents, so each sequence is one.

        size = self.dtype.itemsize
        self.documents = sequences if self._firsts is None else boundaries - 1
        self.tokens = int(self._offsets[-1]) // size + int(lengths[-1])
        for first in range(0, sequences, sequences // 4 + 1):
            offsets = read(self._offsets, first, first + 65)
            sizes = read(lengths, first, first + len(offsets) - 1).astype(np.int64) * size
            if self._offsets[0] != 0 or (np.diff(offsets) != sizes).any():
                raise damaged(path, "the index's sequences do not lie end to end")
        release(data)

    def bounds(self, first: int, stop: int) -> np.ndarray:
        """The token at which each of these documents begins, and then the last one's end."""
        stop = min(stop, self.documents)
        firsts = self._firsts
        sequences = np.arange(first, stop + 1) if firsts is None else read(firsts, first, stop + 1)
        starts = self._offsets[sequences.clip(0, len(self._offsets) - 1)] // self.dtype.itemsize
        release(self._offsets[sequences[0] : sequences[-1] + 1])
        return np.where(sequences < len(self._offsets), starts, self.tokens)

    def beginnings(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop` at which a document begins."""
        # numpy's own search would copy the arrays, since the header leaves them unaligned.
        documents = range(self.documents)
        first, last = (bisect.bisect_left(documents, n, key=self._start) for n in (start, stop))
        release(self._data)  # The search has touched pages all over it.
        return self.bounds(first, last)[:-1]

    def _start(self, document: int) -> int:
        sequence = document if self._firsts is None else self._firsts[document]
        if sequence >= len(self._offsets):
            return self.tokens
        return int(self._offsets[sequence]) // self.dtype.itemsize


def _read_header(path: Path, data: np.ndarray) -> tuple[np.dtype, int, int]:
    help = "write it again with `shardwright data` or Megatron-LM's preprocess_data.py"
    if data[:6].tobytes() == b"TNTIDX":
        raise UsageError("the index has the old `TNTIDX` format", at=str(path), help=help)
    if len(data) < HEADER.size or data[: len(MAGIC)].tobytes() != MAGIC:
        raise damaged(path, "the file does not begin as a Megatron index does")
    _, version, code, sequences, boundaries = HEADER.unpack_from(data.data)
    if version != VERSION:
        raise UsageError(f"the index has version {version}, not {VERSION}", at=str(path), help=help)
    if code not in DTYPES:
        raise UsageError(f"the index's type {code} is not an integer", at=str(path), help=help)
    return np.dtype(DTYPES[code]), sequences, boundaries
