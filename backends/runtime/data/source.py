"""What the loader needs of data: numbered samples, and an order to take them in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..seeds import derive

IGNORED = -100
"""A target that does not count in the loss."""

Key = tuple[int | str, ...]
"""What random choices are derived from."""


class Example(NamedTuple):
    """One sample as the model sees it. It is padded if it is shorter than `seq_len`."""

    ids: np.ndarray
    targets: np.ndarray
    begins: np.ndarray
    """True where a document begins."""

    def fields(self, seq_len: int, with_documents: bool) -> np.ndarray:
        """Rows of ids and targets, and if asked for, of documents and positions."""
        length = len(self.ids)
        rows = np.zeros((4 if with_documents else 2, seq_len), np.int64)
        rows[0, :length], rows[1, :length], rows[1, length:] = self.ids, self.targets, IGNORED
        if with_documents:
            begins, places = np.zeros(seq_len, bool), np.arange(seq_len)
            begins[:length] = self.begins
            begins[0] = begins[length : length + 1] = True  # Padding is a document of its own.
            rows[2] = begins.cumsum() - 1
            rows[3] = places - np.maximum.accumulate(places * begins)
        return rows


PADDING = Example(*np.zeros((3, 0), np.int64))

Sample = Example | Mapping[str, Tensor]
"""Named tensors have the same shapes and dtypes in all samples of a source."""


def padding_like(sample: Sample) -> Sample:
    """A sample that adds nothing to the loss."""
    if isinstance(sample, Example):
        return PADDING
    return {**sample, "targets": torch.full_like(sample["targets"], IGNORED)}


class Source(ABC):
    seq_len: int
    samples: int
    """The length of an epoch."""
    scanned: bool
    """Whether all samples are known to be sound, so that reading one cannot fail."""
    masked: bool
    """Whether some targets may not count."""
    held_out: "Source | None" = None

    @abstractmethod
    def example(self, index: int) -> Sample: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Differs for data that gives other samples, and is the same wherever the data lies."""

    def draw(self, position: int, key: Key, shuffle: bool) -> Sample:
        """The sample at a position of the endless run of epochs."""
        epoch, index = divmod(position, self.samples)
        if shuffle:
            index = permute(index, self.samples, derive(*key, "epoch", epoch))
        return self.visit(index, (*key, epoch))

    def visit(self, index: int, key: Key) -> Sample:
        """`example`, for data that may differ from one seed or epoch to the next."""
        return self.example(index)


def permute(index: int, size: int, key: int) -> int:
    """Element `index` of a random permutation of `range(size)`, in constant memory.

    A Feistel network permutes the numbers of an even count of bits; applying it until the result
    is below `size` permutes those.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            left, right = right, left ^ (derive(key, turn, right) & mask)
        index = left << bits | right
        if index < size:
            return index
