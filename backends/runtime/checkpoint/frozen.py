"""Frozen weights, which a run writes once and each of its checkpoints links to.

A 16-bit program holds them rounded, so they are written from where the run got them.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..errors import DiskError
from ..initial import InitialWeights
from ..layout import Entry
from ..mesh import Mesh
from ..stores import Piece
from .checksums import CHECKSUMS, read_checksums
from .chunks import Chunk, write_chunks
from .files import new_file, saving_to
from .folders import list_checkpoints
from .mending import Sources, damaged
from .reader import FROZEN, CheckpointReader


class DamagedFrozen(DiskError):
    """A file has changed since the run wrote it, so no checkpoint may link to it."""


class FrozenWeights:
    """The files that this rank adds to each checkpoint.

    All ranks call `store`, `recover` and `mend` together.
    """

    def __init__(
        self,
        mesh: Mesh,
        run: Path,
        entries: dict[str, Entry],
        pieces: list[Piece],
        initial: Callable[[], InitialWeights],
    ) -> None:
        """`pieces` are the parts that fall to this rank."""
        self._mesh, self._run, self._folder = mesh, run, run / "checkpoints" / ".frozen"
        self._entries, self._pieces, self._initial = entries, pieces, initial
        self._names = {name for name, entry in entries.items() if entry["role"] == "frozen"}
        self._chunks: list[Chunk] = []

    def store(self, checkpoint: CheckpointReader | None) -> None:
        """Whenever the run has taken its weights from this checkpoint, or from its start."""
        if not self._names:
            return
        self._clear()
        with self._mesh.together(), saving_to(self._folder):
            stored = _frozen_chunks(checkpoint.path) if checkpoint else []
            if checkpoint and {chunk.name for chunk in stored} == self._names:
                self._chunks = self._own(stored)
                _link(self._chunks, checkpoint.path, self._folder)
            else:
                self._write(self._exact(checkpoint))

    def add_to(self, checkpoint: Path) -> list[Chunk]:
        if chunk := next(damaged(self._folder, self._chunks), None):
            raise DamagedFrozen(
                f"the frozen weights in `{chunk.file}` are missing or damaged",
                at=str(self._folder),
                help="check that disk, and start the run again",
            )
        _link(self._chunks, self._folder, checkpoint)
        return self._chunks

    def recover(self, damage: DamagedFrozen) -> None:
        """Rebuild the files or, failing that, write new ones from the weights in memory."""
        mesh = self._mesh
        if self._rebuild(self._folder, self._chunks):
            mesh.print(f"warning: {damage.message}; they have been rebuilt")
            return
        self._clear()
        with mesh.together(), saving_to(self._folder):
            self._write(self._pieces)
        mesh.print(
            f"warning: {damage.message}, and earlier checkpoints may share the damage. "
            "They have been written again from memory, in the precision of the computation."
        )

    def mend(self, checkpoint: Path) -> bool:
        """Rebuild a checkpoint's frozen weights. Nothing is written into another run's folder."""
        if checkpoint.parent.resolve() != self._folder.parent.resolve():
            return False
        return self._rebuild(checkpoint, self._own(_frozen_chunks(checkpoint)))

    def close(self) -> None:
        """Leave the files to the checkpoints alone."""
        with suppress(OSError):  # The last rank to leave finds the folder empty.
            for file in {chunk.file for chunk in self._chunks}:
                (self._folder / file).unlink()
            self._folder.rmdir()

    def _clear(self) -> None:
        with self._mesh.together(), saving_to(self._folder):
            if self._mesh.rank == 0:
                self._folder.mkdir(parents=True, exist_ok=True)
                for left_over in self._folder.iterdir():
                    left_over.unlink()

    def _own(self, chunks: list[Chunk]) -> list[Chunk]:
        """The ranks divide the files, which another layout may have written."""
        files = set(sorted({chunk.file for chunk in chunks})[self._mesh.rank :: self._mesh.size])
        return [chunk for chunk in chunks if chunk.file in files]

    def _rebuild(self, folder: Path, chunks: list[Chunk]) -> bool:
        sources = Sources([*list_checkpoints(self._run).values()], self._initial(), self._entries)
        return not self._mesh.max(int(not sources.mend(folder, chunks)))

    def _exact(self, checkpoint: CheckpointReader | None) -> Iterator[Piece]:
        initial = self._initial()
        for piece in self._pieces:
            span, dtype = piece.part.span, piece.part.store.dtype
            dtype = torch.float32 if dtype.is_floating_point else dtype
            flat = torch.zeros(span.stop - span.start, dtype=dtype)
            if checkpoint and piece.name in checkpoint.weights:
                checkpoint.read_into([piece._replace(flat=flat)])
            else:
                initial.fill(piece.name, self._entries[piece.name], piece.boxes, flat)
            yield piece._replace(flat=_narrowest(flat))

    def _write(self, pieces: Iterable[Piece]) -> None:
        chunks = write_chunks(self._folder, self._mesh.rank, pieces, FROZEN) if self._pieces else []
        # A tensor's boxes may be stored in several dtypes. All are read as the index says.
        self._chunks = [
            chunk._replace(dtype="float32") if chunk.dtype.endswith("float16") else chunk
            for chunk in chunks
        ]


def _frozen_chunks(checkpoint: Path) -> list[Chunk]:
    from .storage import read_index, stored_chunks

    if not (checkpoint / CHECKSUMS).exists():  # format 1
        return []
    chunks = stored_chunks(read_index(checkpoint), read_checksums(checkpoint))
    return [chunk for chunk in chunks if chunk.file.startswith(FROZEN)]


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
