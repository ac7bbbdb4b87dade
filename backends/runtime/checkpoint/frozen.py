"""Frozen weights, which a run writes once and each of its checkpoints links to.

A 16-bit program holds them rounded, so they are written from where the run got them.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..initial import InitialWeights
from ..layout import Entry
from ..mesh import Mesh
from ..stores import Piece
from .checksums import read_checksums
from .chunks import Chunk, write_chunks
from .files import new_file, saving_to
from .reader import CheckpointReader

_PREFIX = "frozen"


class FrozenWeights:
    """The files that this rank adds to each checkpoint. Nothing ever writes into one."""

    def __init__(
        self, mesh: Mesh, run: Path, entries: dict[str, Entry], pieces: list[Piece]
    ) -> None:
        """`pieces` are the parts that fall to this rank."""
        self._mesh, self._folder, self._pieces = mesh, run / "checkpoints" / ".frozen", pieces
        self._entries = {name: e for name, e in entries.items() if e["role"] == "frozen"}
        self._chunks: list[Chunk] = []

    def store(self, checkpoint: CheckpointReader | None, initial: InitialWeights) -> None:
        """All ranks call it, whenever the run has taken its weights from these."""
        if not self._entries:
            return
        mesh, folder = self._mesh, self._folder
        with mesh.together(), saving_to(folder):
            if mesh.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                for left_over in folder.iterdir():
                    left_over.unlink()
        with mesh.together(), saving_to(folder):
            if checkpoint and (stored := self._stored_apart(checkpoint)):
                self._chunks = stored if mesh.rank == 0 else []
                _link(self._chunks, checkpoint.path, folder)
            else:
                self._chunks = self._write(checkpoint, initial) if self._pieces else []

    def add_to(self, checkpoint: Path) -> list[Chunk]:
        _link(self._chunks, self._folder, checkpoint)
        return self._chunks

    def close(self) -> None:
        """Leave the files to the checkpoints alone."""
        with suppress(OSError):  # The last rank to leave finds the folder empty.
            for file in {chunk.file for chunk in self._chunks}:
                (self._folder / file).unlink()
            self._folder.rmdir()

    def _stored_apart(self, checkpoint: CheckpointReader) -> list[Chunk]:
        """Its frozen chunks, if the very same weights were frozen there."""
        from .storage import read_metadata, stored_chunks

        if not any(checkpoint.path.glob(f"{_PREFIX}_*.distcp")):
            return []
        found = stored_chunks(read_metadata(checkpoint.path), read_checksums(checkpoint.path))
        chunks = [chunk for chunk in found if chunk.file.startswith(_PREFIX)]
        return chunks if {chunk.name for chunk in chunks} == self._entries.keys() else []

    def _write(self, checkpoint: CheckpointReader | None, initial: InitialWeights) -> list[Chunk]:
        def exact() -> Iterator[Piece]:
            for piece in self._pieces:
                span, dtype = piece.part.span, piece.part.store.dtype
                dtype = torch.float32 if dtype.is_floating_point else dtype
                flat = torch.zeros(span.stop - span.start, dtype=dtype)
                if checkpoint and piece.name in checkpoint.weights:
                    checkpoint.read_into([piece._replace(flat=flat)])
                else:
                    initial.fill(piece.name, self._entries[piece.name], piece.boxes, flat)
                yield piece._replace(flat=_narrowest(flat))

        # A tensor's boxes may be stored in several dtypes. All are read as the index says.
        return [
            chunk._replace(dtype="float32") if chunk.dtype.endswith("float16") else chunk
            for chunk in write_chunks(self._folder, self._mesh.rank, exact(), _PREFIX)
        ]


def _narrowest(values: Tensor) -> Tensor:
    """In 16 bits where that loses nothing, as with most published weights."""
    for dtype in (torch.bfloat16, torch.float16) if values.is_floating_point() else ():
        if torch.equal((narrow := values.to(dtype)).float(), values):
            return narrow
    return values


def _link(chunks: Iterable[Chunk], source: Path, target: Path) -> None:
    for name in {chunk.file for chunk in chunks}:
        try:
            os.link(source / name, target / name)
        except OSError:  # on another file system, or one that has no hard links
            with (source / name).open("rb") as original, new_file(target / name) as copy:
                shutil.copyfileobj(original, copy)
