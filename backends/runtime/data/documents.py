"""Samples that heed the ends of documents: one document in each, or long ones cut or left out.

Each document yields some units: samples if it stands alone, and tokens if it is packed. A table
holds their running total for each block of documents, and a look-up adds up one block.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..seeds import derive
from .formats import TokenFile
from .mapping import signature
from .megatron import Index
from .tokens import Corpus, Span, too_little_data

BLOCK = 1024
TABLE_VERSION = 1


class Documents(Corpus):
    """`folder` holds the tables that the compiler made. One that is missing is made here."""

    def __init__(
        self, paths: Sequence[Path], *, pack: bool, overlong: str, folder: Path, **options: Any
    ) -> None:
        self._pack, self._overlong, self._folder = pack, overlong, folder
        self.tables: dict[str, np.ndarray] = {}
        """By the name of the file in which each may be kept."""
        super().__init__(paths, **options)
        self.masked = self.masked or not pack

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-{derive(self._pack, self._overlong, *self._firsts):016x}"

    def _count_samples(self) -> int:
        self._tables = [self._table(file) for file in self.files]
        self._firsts = list(itertools.accumulate((int(t[-1]) for t in self._tables), initial=0))
        units, at = self._firsts[-1], ", ".join(map(str, self.paths))
        samples = self._samples_in(units) if self._pack else units
        if samples == 0:
            error = too_little_data(units, self.seq_len, at)
            error.message = f"data.overlong={self._overlong} leaves too little for one sample"
            error.help = "give more data, or choose another train.seq_len or data.overlong"
            raise error
        return samples

    def _units(self, lengths: np.ndarray) -> np.ndarray:
        longest = self.longest
        if self._overlong == "truncate":
            lengths = np.minimum(lengths, longest)
        elif self._overlong == "drop":
            lengths = np.where(lengths > longest, 0, lengths)
        return lengths if self._pack else -(-np.maximum(lengths - self.overlap, 0) // self.seq_len)

    def _table(self, file: TokenFile) -> np.ndarray:
        index = self._index(file)
        shape = f"{index.documents} {index.bounds(0, BLOCK).sum()} {signature(file.tokens).hex()}"
        key = derive(
            shape, self.seq_len, self._pack, self._overlong, *["apart"] * (not self.overlap)
        )
        name = f"documents-v{TABLE_VERSION}-{key:016x}.npy"
        if (self._folder / name).is_file():
            table = np.load(self._folder / name, mmap_mode="r")
        else:
            sums = [
                np.add.reduceat(self._units(lengths), np.arange(0, len(lengths), BLOCK))
                for lengths in document_lengths(index)
            ]
            table = np.concatenate([np.zeros(1, np.int64), *sums]).cumsum()
        self.tables[name] = table
        return table

    def _index(self, file: TokenFile) -> Index:
        if file.index is None:
            setting = f"data.overlong={self._overlong}" if self._pack else "data.pack=false"
            raise UsageError(
                f"{setting} needs a list of documents, and `{file.path.name}` has none",
                at=str(file.path),
                help="give a Megatron pair, such as `shardwright data` writes, or the text itself",
            )
        return file.index

    def _spans(self, index: int) -> list[Span]:
        if not self._pack:
            (file, start, stop), skipped = next(self._documents_from(index))
            start += skipped * self.seq_len
            return [Span(file, start, min(stop, start + self.longest))]
        spans, wanted = [], self.longest
        for (file, start, stop), skipped in self._documents_from(index * self.seq_len):
            stop = min(stop, start + self.longest, start + skipped + wanted)
            spans.append(Span(file, start + skipped, stop))
            wanted -= stop - start - skipped
            if not wanted:
                break
        return spans

    def _documents_from(self, unit: int) -> Iterator[tuple[Span, int]]:
        """The documents that yield `unit` and those after it, each with its units before that."""
        while unit < self._firsts[-1]:
            number = bisect.bisect_right(self._firsts, unit) - 1
            file, table, first = self.files[number], self._tables[number], self._firsts[number]
            block = int(np.searchsorted(table, unit - first, side="right")) - 1
            bounds = self._index(file).bounds(block * BLOCK, (block + 1) * BLOCK)
            units = self._units(np.diff(bounds))
            ends = units.cumsum() + (first + int(table[block]))
            if ends[-1] != first + table[block + 1]:
                raise UsageError(
                    "the documents have changed since the program was compiled",
                    at=str(file.path),
                    help="compile again",
                )
            for place in np.flatnonzero((ends > unit) & (units > 0)):
                span = Span(file, int(bounds[place]), int(bounds[place + 1]))
                yield span, unit - int(ends[place] - units[place])
                unit = int(ends[place])


def document_lengths(index: Index) -> Iterator[np.ndarray]:
    """In runs of whole blocks."""
    step = 64 * BLOCK
    for first in range(0, index.documents, step):
        yield np.diff(index.bounds(first, first + step))
