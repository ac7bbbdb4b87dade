"""Writes tokens as they come, in constant memory. No file has its name until it is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import numpy as np

from shardwright.backends.runtime.data import loss_mask, megatron
from shardwright.backends.runtime.data.formats import DTYPES
from shardwright.backends.runtime.data.mapping import map_bytes, signature

LONGEST_SEQUENCE = 2**30
"""The index holds lengths as int32, so a longer text becomes several sequences of a document."""
_UINT16_BELOW = 65500  # Megatron-LM's own rule


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    counts: np.ndarray
    """Whether each token counts in the loss."""
    ends: list[int] = field(default_factory=list)
    """The places in `tokens` at which a document ends."""
    blank: int = 0
    """Records that held no text."""


class BareWriter:
    """Tokens with no header and no index."""

    def __init__(self, prefix: Path, vocab: int) -> None:
        self.path = Path(f"{prefix}.bin" if vocab <= 2**16 else f"{prefix}.u32")
        self.dtype = DTYPES[self.path.suffix]
        self.tokens = self.blank = 0
        self.files: list[Path] = []
        """What was written, once it is whole."""

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._work = Path(tempfile.mkdtemp(prefix=".tokenising-", dir=self.path.parent))
        self._open: list[IO[bytes]] = []
        self._tokens = self._new_file(self.path.suffix)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._publish()
        finally:
            shutil.rmtree(self._work, ignore_errors=True)
            for file in self._open:
                file.close()

    def write(self, encoded: Encoded) -> None:
        self._tokens.write(encoded.tokens.astype(self.dtype).data)
        self.tokens += len(encoded.tokens)
        self.blank += encoded.blank

    def _new_file(self, suffix: str) -> IO[bytes]:
        self._open.append((self._work / f"new{suffix}").open("w+b"))
        return self._open[-1]

    def _publish(self) -> None:
        self._rename(self._tokens)

    def _rename(self, *files: IO[bytes]) -> None:
        for file in files:
            file.flush()
            os.fsync(file.fileno())
        for file in files:
            written = Path(file.name)
            self.files.append(written.replace(self.path.with_suffix(written.suffix)))


class PairWriter(BareWriter):
    """Megatron-LM's .bin and .idx, and a .mask if some tokens do not count."""

    def __init__(self, prefix: Path, vocab: int) -> None:
        super().__init__(prefix, vocab)
        self._code = 8 if vocab < _UINT16_BELOW else 4
        self.path, self.dtype = Path(f"{prefix}.bin"), np.dtype(megatron.DTYPES[self._code])
        self.documents = self.counted = self.longest = 0
        self._sequences = self._document_start = 0
        self._odd_bits = np.zeros(0, bool)

    def __enter__(self) -> Self:
        super().__enter__()
        self._lengths, self._firsts, self._mask = map(self._new_file, (".len", ".doc", ".mask"))
        self._firsts.write(bytes(8))
        self._mask.write(bytes(loss_mask.HEADER.size))
        return self

    def write(self, encoded: Encoded) -> None:
        lengths: list[int] = []
        firsts = []
        for end in encoded.ends:
            length = self.tokens + end - self._document_start
            self._document_start += length
            self.longest = max(self.longest, length)
            lengths += [min(rest, LONGEST_SEQUENCE) for rest in range(length, 0, -LONGEST_SEQUENCE)]
            firsts.append(self._sequences + len(lengths))
        self._lengths.write(np.array(lengths, "<i4").data)
        self._firsts.write(np.array(firsts, "<i8").data)
        self._sequences += len(lengths)
        self.documents += len(firsts)

        bits = np.concatenate([self._odd_bits, encoded.counts])
        whole, self._odd_bits = np.split(bits, [len(bits) // 8 * 8])
        self._mask.write(np.packbits(whole, bitorder="little").data)
        self.counted += int(encoded.counts.sum())
        super().write(encoded)

    def _publish(self) -> None:
        """The index and the mask each check the tokens, so a mix of old and new is refused."""
        if self.counted < self.tokens:
            self._rename(self._finish_mask(), self._write_index(), self._tokens)
        else:
            self._rename(self._write_index(), self._tokens)
            self.path.with_suffix(".mask").unlink(missing_ok=True)

    def _write_index(self) -> IO[bytes]:
        index = self._new_file(".idx")
        sizes = self._sequences, self.documents + 1
        index.write(megatron.HEADER.pack(megatron.MAGIC, megatron.VERSION, self._code, *sizes))
        index.writelines(_blocks(self._lengths))
        offset = 0
        for block in _blocks(self._lengths):
            lengths = np.frombuffer(block, "<i4").astype("<i8") * self.dtype.itemsize
            index.write((offset + lengths.cumsum() - lengths).astype("<i8").data)
            offset += int(lengths.sum())
        index.writelines(_blocks(self._firsts))
        return index

    def _finish_mask(self) -> IO[bytes]:
        self._tokens.flush()
        written_for = signature(map_bytes(Path(self._tokens.name)).view(self.dtype))
        header = loss_mask.MAGIC, loss_mask.VERSION, self.tokens, self.counted, written_for
        self._mask.write(np.packbits(self._odd_bits, bitorder="little").data)
        self._mask.seek(0)
        self._mask.write(loss_mask.HEADER.pack(*header))
        return self._mask


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(2**20):
        yield block
