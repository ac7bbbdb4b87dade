"""One checkpoint: tensors under the model's own names, and checkpoint.json beside them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..boxes import whole_box
from ..errors import Problem, UsageError
from ..stores import Piece
from .checksums import (
    CHECKSUMS,
    Checksums,
    DamagedFile,
    Span,
    is_intact,
    read_checksums,
)

VERSION, WITHOUT_ADAPTERS = 3, 2
"""A reader of format 2 would export adapters unmerged. Format 1 has no checksums.json."""
RECORD = "checkpoint.json"
INDEX = ".metadata"
FROZEN = "frozen"
"""How the names of the files of frozen weights begin."""


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, cause: Exception) -> None:
        super().__init__(
            f"checkpoint {path.name} is damaged: {cause}",
            at=str(path),
            help="restore it from a copy, or move it away",
        )
        file = cause.file if isinstance(cause, DamagedFile) else ""
        self._parts = path, DamagedFile(str(cause), file)
        self.is_in_frozen = file.startswith(FROZEN)
        if self.is_in_frozen:
            self.note = "that file holds only frozen weights, and a run's checkpoints share it"
            self.help = (
                "restore the file from a copy, or start train.py on that run, which rebuilds it\n"
                "if the program, or model.weights at launch, gives the very same weights"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """The rank that finds the damage sends it to the others."""
        return type(self), self._parts


class CheckpointReader:
    """One checkpoint, written in any layout. Reading needs no process group and runs no code.

    Opening it checks the record, the index and the files' sizes. A tensor is checked before it is
    first read.
    """

    record: dict[str, Any]
    """The contents of checkpoint.json."""
    tensors: Mapping[str, Any]
    """Each stored tensor's metadata: its `.size` and its `.properties.dtype`."""
    weights: Mapping[str, Any]
    """The same for the model's tensors alone, in the model's order."""

    def __init__(self, path: Path) -> None:
        from .storage import read_metadata, stored_spans

        self.path = Path(path)
        with self._reading():
            self.record = json.loads((self.path / RECORD).read_bytes())
            self._checksums = self._read_checksums(self.record["version"])
            self._metadata = read_metadata(self.path)
            self._unchecked = stored_spans(self._metadata)
            self.tensors = self._metadata.state_dict_metadata
            self.weights = {name: self.tensors[name] for name in self.record["weights"]}
            self.step: int = self.record["step"]

    def verify(self, names: Iterable[str], rank: int = 0, ranks: int = 1) -> None:
        """Check these tensors' bytes. Ranks that tell each other the outcome check a part each."""
        names = [name for name in dict.fromkeys(names) if name in self._unchecked]
        spans = [(span, name) for name in names for span in self._unchecked[name]]
        by_size = sorted(spans, key=lambda each: each[0].length)  # so that the parts are even
        with self._reading():
            for span, name in sorted(by_size[rank::ranks]):
                if not is_intact(self.path, span, self._checksums):
                    message = f"`{name}` in `{span.file}` does not match its checksum"
                    raise DamagedFile(message, span.file)
        for name in names:
            del self._unchecked[name]

    def read(self, name: str) -> Tensor:
        """One whole tensor, on the CPU."""
        stored = self.tensors[name]
        tensor = torch.empty(stored.size, dtype=stored.properties.dtype)
        self.read_into([Piece(name, stored.size, [whole_box(stored.size)], tensor.view(-1))])
        return tensor

    def read_into(self, pieces: Iterable[Piece]) -> None:
        from .storage import read_pieces

        pieces = list(pieces)
        self.verify(piece.name for piece in pieces)
        with self._reading():
            read_pieces(self.path, self._metadata, pieces)

    def _read_checksums(self, version: int) -> Checksums | None:
        if version > VERSION:
            raise UsageError(
                f"the checkpoint has format {version}, but this program reads up to {VERSION}",
                at=str(self.path),
                help="use the release of Shardwright that wrote it",
            )
        if version == 1 and not (self.path / CHECKSUMS).exists():
            return None
        checksums = read_checksums(self.path)
        sizes = {file.name: file.stat().st_size for file in self.path.iterdir()}
        for name in sorted({INDEX, *(span.file for span in checksums)}):
            if name not in sizes:
                raise DamagedFile(f"`{name}` is missing", name)
            is_tensors = name.endswith(".distcp")
            if not (is_tensors or is_intact(self.path, Span(name, 0, sizes[name]), checksums)):
                raise ValueError(f"`{name}` does not match its checksum")
        return checksums

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Problem:  # the fault is not in the files
            raise
        except Exception as cause:  # a broken pickle can raise nearly anything
            raise DamagedCheckpoint(self.path, cause) from cause
