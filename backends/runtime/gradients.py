"""Whole gradients that need no zeroing pass: the first product overwrites, and later ones add.

What a matrix holds is stale until then. Any other way to its memory zeroes it first, so a tied
weight, a loop over chunks or a parameter that gets no gradient cannot meet stale numbers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import pairwise

import torch
from torch import Tensor

from . import kernels
from .flat import Flat
from .stores import MemoryStore, Mode


class GradientBuffer:
    """One bucket's flat gradients, in pieces that end wherever a matrix begins or ends."""

    def __init__(self, flat: Flat, whole: Tensor) -> None:
        self._whole = whole
        self.views: dict[str, Tensor] = {}
        flat.expose(self.views, whole)
        spans = {
            key: (start := view.storage_offset() - whole.storage_offset(), start + view.numel())
            for key, view in self.views.items()
            if view.ndim > 1
        }
        edges = sorted({0, flat.size}.union(*spans.values()))
        place = {edge: index for index, edge in enumerate(edges)}
        self._pieces = whole.split([stop - start for start, stop in pairwise(edges)] or [0])
        self._pieces_of = {key: set(range(place[a], place[b])) for key, (a, b) in spans.items()}
        self._matrices = set[int]().union(*self._pieces_of.values())
        self._rest = [piece for n, piece in enumerate(self._pieces) if n not in self._matrices]
        self._stale: set[int] = set()

    def clear(self) -> None:
        """Start again from zero. Only vectors and padding are written."""
        self._stale = set(self._matrices)
        if self._rest:
            torch._foreach_zero_(self._rest)

    def whole(self) -> Tensor:
        self._zero(self._stale)
        return self._whole

    def view(self, key: str) -> Tensor:
        self._zero(self._stale.intersection(self._pieces_of.get(key, ())))
        return self.views[key]

    def claim(self, key: str) -> tuple[Tensor, bool]:
        """A gradient, and whether the caller must overwrite all of it."""
        if key in self._pieces_of and self._pieces_of[key] <= self._stale:
            self._stale -= self._pieces_of[key]
            return self.views[key], True
        return self.view(key), False

    def _zero(self, pieces: set[int]) -> None:
        if pieces:
            torch._foreach_zero_([self._pieces[n] for n in pieces])
            self._stale = self._stale - pieces


class Sums(MemoryStore):
    """Gradient sums on the device. `settle` zeroes whatever this step has not written."""

    def __init__(self, tensor: Tensor, settle: Callable[[], object]) -> None:
        super().__init__(tensor)
        self._settle = settle

    def open(
        self, span: slice, mode: Mode, buffer: Tensor | None = None
    ) -> AbstractContextManager[Tensor]:
        self._settle()
        return super().open(span, mode)


class Gradients(Mapping[str, Tensor]):
    """The `dw` of blocks.py: the gradients of a call's buckets, by the block's names for them."""

    def __init__(self, homes: Mapping[str, tuple[GradientBuffer, str]] = {}) -> None:
        """A gradient's home is its buffer, and its key there."""
        self._homes = dict(homes)

    def add_outer(self, key: str, a: Tensor, b: Tensor) -> None:
        """self[key] += a.T @ b, summed over all leading dimensions."""
        grad, is_first = self.claim(key)
        kernels.add_outer(grad, a, b, beta=0 if is_first else 1)

    def claim(self, key: str) -> tuple[Tensor, bool]:
        """A gradient, and whether the caller must overwrite all of it."""
        buffer, name = self._homes[key]
        return buffer.claim(name)

    def attach(self, buffer: GradientBuffer, prefix: str = "") -> None:
        """Add the buffer's gradients whose keys have the prefix, under the rest of the key."""
        for name in buffer.views:
            if name.startswith(prefix):
                self._homes[name.removeprefix(prefix)] = buffer, name

    def detach(self, buffer: GradientBuffer) -> None:
        for key in buffer.views:
            del self._homes[key]

    def __getitem__(self, key: str) -> Tensor:
        buffer, name = self._homes[key]
        return buffer.view(name)

    def __setitem__(self, key: str, value: Tensor) -> None:
        """Ends `dw[key] += x`, which has added in place."""
        buffer, name = self._homes[key]
        if value is not buffer.views[name]:
            self[key].copy_(value)

    def __or__(self, other: "Gradients") -> "Gradients":
        return Gradients(self._homes | other._homes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
