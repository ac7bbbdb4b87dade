"""Bringing each matrix's parts together on one rank, and taking the result back to them all.

A line of ranks divides a round's lots into equal runs, one for each of its ranks, and leaves each
run to the next line. After the last line, a rank has the whole matrices of one lot.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch.distributed as dist
from torch import Tensor

from .boxes import Box, Shape
from .collectives import all_gather
from .mesh import Axis
from .stores import Store


@dataclass(frozen=True)
class Matrix:
    """A parameter, or one of those that are stacked in this rank's shard of it."""

    name: str
    place: int
    """In the stack."""
    shape: Shape
    """Of the whole matrix."""
    shards: Sequence[Sequence[Box]]
    """Where each tp rank's shard lies in the whole, if tp splits it."""
    elements: range
    """Where this rank's shard lies in the bucket's flat buffer."""
    owner: int
    """This rank's place among those that own a slice of that buffer."""
    grads: Store
    """That slice of the gradients."""

    def owned_by(self, owner: int) -> range:
        first, elements = owner * self.grads.size, self.elements
        return range(max(elements.start, first), min(elements.stop, first + self.grads.size))

    @property
    def owned(self) -> range:
        return self.owned_by(self.owner)


Runs = Sequence[Sequence[Matrix]]
Pairs = Iterator[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Line(ABC):
    axis: Axis

    @abstractmethod
    def share_work(self, runs: Runs, held: Tensor, work: Callable[[Tensor], None]) -> None:
        """Have `work` overwrite this rank's run, and put the results of all runs in `held`."""


class Copies(Line):
    """Each rank has the same elements, so only results travel."""

    def share_work(self, runs: Runs, held: Tensor, work: Callable[[Tensor], None]) -> None:
        parts = held.split([sum(len(matrix.owned) for matrix in run) for run in runs])
        own = parts[self.axis.index]
        work(own)
        if len(held):
            padded = held.new_zeros(len(parts), max(map(len, parts)))
            padded[self.axis.index, : len(own)].copy_(own)
            all_gather(padded.view(-1), padded[self.axis.index], self.axis.group)
            for part, row in zip(parts, padded, strict=True):
                part.copy_(row[: len(part)])


class _Cut(Line):
    """Each rank has other elements."""

    @abstractmethod
    def _part(self, matrix: Matrix, rank: int) -> int:
        """The elements that a rank has."""

    @abstractmethod
    def _joined(self, matrix: Matrix) -> int:
        """The elements that the parts make up."""

    @abstractmethod
    def _places(self, matrix: Matrix, rank: int, joined: Tensor, part: Tensor) -> Pairs:
        """Views of the same elements, in the joined parts and in a rank's own."""

    def share_work(self, runs: Runs, held: Tensor, work: Callable[[Tensor], None]) -> None:
        axis, own = self.axis, runs[self.axis.index]
        leaving = [sum(self._part(matrix, axis.index) for matrix in run) for run in runs]
        arriving = [sum(self._part(matrix, rank) for matrix in own) for rank in range(axis.size)]

        parts, joined = held.new_empty(sum(arriving)), held.new_empty(sum(map(self._joined, own)))
        dist.all_to_all_single(parts, held, arriving, leaving, group=axis.group)
        self._copy(own, joined, parts, joining=True)
        del parts
        work(joined)
        parts = held.new_zeros(sum(arriving))  # Padding gets no update.
        self._copy(own, joined, parts, joining=False)
        dist.all_to_all_single(held, parts, leaving, arriving, group=axis.group)

    def _copy(
        self, matrices: Sequence[Matrix], joined: Tensor, parts: Tensor, *, joining: bool
    ) -> None:
        wholes, start = _split(joined, list(map(self._joined, matrices))), 0
        for rank in range(self.axis.size):
            for matrix, whole in zip(matrices, wholes, strict=True):
                if length := self._part(matrix, rank):
                    for pair in self._places(matrix, rank, whole, parts[start : start + length]):
                        Tensor.copy_(*(pair if joining else pair[::-1]))
                    start += length


class Slices(_Cut):
    """ZeRO's owners, whose ranges make up a tp shard."""

    def _part(self, matrix: Matrix, rank: int) -> int:
        return len(matrix.owned_by(rank))

    def _joined(self, matrix: Matrix) -> int:
        return len(matrix.elements)

    def _places(self, matrix: Matrix, rank: int, joined: Tensor, part: Tensor) -> Pairs:
        start = matrix.owned_by(rank).start - matrix.elements.start
        yield joined[start : start + len(part)], part


class Shards(_Cut):
    """The tp ranks, whose shards make up the matrix."""

    def _part(self, matrix: Matrix, rank: int) -> int:
        return len(matrix.elements)

    def _joined(self, matrix: Matrix) -> int:
        return math.prod(matrix.shape)

    def _places(self, matrix: Matrix, rank: int, joined: Tensor, part: Tensor) -> Pairs:
        for box in matrix.shards[rank]:
            (top, left), (rows, columns) = box.offsets, box.sizes
            yield joined.view(matrix.shape)[top : top + rows, left : left + columns], box.view(part)


def on_whole_matrices(
    lines: Sequence[Line], lots: Runs, held: Tensor, work: Callable[[Matrix, Tensor], None]
) -> None:
    """Have one rank's `work` overwrite each matrix. `held` has this rank's parts, end to end."""
    if not any(lots):
        return
    if not lines:
        [lot] = lots
        for matrix, flat in zip(lot, _split(held, [math.prod(m.shape) for m in lot]), strict=True):
            work(matrix, flat.view(matrix.shape))
        return
    line, *inner = lines
    length = len(lots) // line.axis.size
    runs = [lots[start : start + length] for start in range(0, len(lots), length)]
    line.share_work(
        [list(chain(*run)) for run in runs],
        held,
        lambda own: on_whole_matrices(inner, runs[line.axis.index], own, work),
    )


def _split(flat: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return flat.split(lengths) if lengths else ()
