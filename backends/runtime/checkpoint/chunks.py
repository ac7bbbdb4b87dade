"""One rank's file of a checkpoint: its boxes end to end, as torch.distributed.checkpoint has them.

That package's own writer is not used, since it needs collectives and takes no checksums.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from ..boxes import Box
from ..stores import Piece
from .checksums import Span
from .files import new_file


class Chunk(NamedTuple):
    """A box of the tensor `name`, and where it was written."""

    name: str
    shape: Sequence[int]
    dtype: str
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    offset: int
    length: int
    checksum: int

    @property
    def span(self) -> Span:
        return Span(self.file, self.offset, self.length)


def write_chunks(folder: Path, rank: int, pieces: Iterable[Piece], kind: str = "_") -> list[Chunk]:
    """It holds one box at a time, wherever the pieces are."""
    folder.mkdir(parents=True, exist_ok=True)
    path, chunks = folder / f"{kind}_{rank}_0.distcp", []
    with new_file(path) as file:
        for piece, box, values in _boxes(pieces):
            offset, checksum = file.tell(), _append(file, values)
            tensor = piece.name, tuple(piece.shape), str(values.dtype).removeprefix("torch.")
            span = Span(path.name, offset, file.tell() - offset)
            chunks.append(Chunk(*tensor, box.offsets, box.sizes, *span, checksum))
    return chunks


def _boxes(pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Box, Tensor]]:
    for piece in pieces:
        with piece.part.open("r") as flat:
            for box in piece.boxes:
                yield piece, box, as_stored(box.view(flat))


def as_stored(values: Tensor) -> Tensor:
    """On the CPU, and such that equal values are saved as equal bytes.

    torch.save writes all of a tensor's storage, and even the strides of dimensions of size 1.
    """
    return torch.from_dlpack(values.contiguous().cpu().view(-1)).view(values.shape)  # no copy


def _append(file: IO[bytes], values: Tensor) -> int:
    """Returns the checksum of what was written."""
    stream: Any = _SummingStream(file)
    torch.save(values, stream)
    if stream.error:
        raise stream.error
    return int(stream.checksum)


class _SummingStream:
    """Holds a failed write back, because torch.save would hide it behind an error of its own."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: memoryview) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            self._file.write(data)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        """The file is flushed once, when it is whole."""
