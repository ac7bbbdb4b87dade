"""Rebuilding a damaged file of frozen weights, byte for byte.

All of a run's checkpoints share that file, so there is no earlier one to go back to. Only bytes
that have the recorded checksum are written, and in place, which mends every link to the file.
"""

import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import UsageError
from ..initial import InitialWeights
from ..layout import Entry
from .checksums import is_intact, read_span
from .chunks import Chunk, as_stored


def damaged(folder: Path, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        with suppress(OSError):
            if is_intact(folder, chunk.span, {chunk.span: chunk.checksum}):
                continue
        yield chunk


@dataclass(frozen=True)
class Sources:
    """Where the right bytes may still be."""

    checkpoints: Sequence[Path]
    initial: InitialWeights
    entries: Mapping[str, Entry]

    def mend(self, folder: Path, chunks: Iterable[Chunk]) -> bool:
        """Returns whether all of these chunks are whole now."""
        for chunk in damaged(folder, chunks):
            right = (each for each in self._candidates(chunk) if zlib.crc32(each) == chunk.checksum)
            if (content := next(right, None)) is None:
                return False
            try:
                _write_at(folder / chunk.file, chunk.offset, content)
            except OSError:
                return False
        return True

    def _candidates(self, chunk: Chunk) -> Iterator[bytes]:
        for folder in self.checkpoints:
            with suppress(OSError):
                yield read_span(folder, chunk.span)
        entry = self.entries.get(chunk.name)
        if not entry or list(entry["shape"]) != list(chunk.shape):
            return
        try:
            values = self.initial.read(chunk.name, entry, tuple(chunk.offsets), tuple(chunk.sizes))
        except UsageError:  # They are no longer where they were.
            return
        for dtype in (values.dtype, torch.bfloat16, torch.float16):
            stream = io.BytesIO()
            torch.save(as_stored(values.to(dtype)), stream)
            yield stream.getvalue()


def _write_at(path: Path, offset: int, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
