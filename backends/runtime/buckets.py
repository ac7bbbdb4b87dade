"""Parameters in flat buffers, and the ZeRO stages as operations on those buffers.

| ZeRO | a rank updates | whole gradients exist                     | whole weights exist |
|------|----------------|-------------------------------------------|---------------------|
| 0    | everything     | always                                    | always              |
| 1    | its slice      | always                                    | always              |
| 2    | its slice      | from `take_grads` to the reduce-scatter   | always              |
| 3    | its slice      | the same                                  | gather to release   |
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .boxes import Box, Shape, find_boxes, local_shape
from .collectives import all_gather, reduce_scatter
from .layout import Entry
from .mesh import Axis, Mesh

ALIGNMENT = 16
"""Tensors and slices start at multiples of this many elements, for vector loads."""


@dataclass(frozen=True, eq=False)
class Share:
    """The part of one tensor that this rank initialises, updates and saves."""

    name: str
    entry: Entry
    boxes: list[Box]
    weights: Tensor
    """Flat. `boxes` say where its elements lie in the unsharded tensor."""
    grads: Tensor | None = None
    """Laid out like `weights`; None unless the tensor is trained."""
    replicas: tuple[Axis, ...] = ()
    """The axes along which other ranks own the very same part."""


@dataclass(frozen=True)
class _Slot:
    """A parameter's place in the flat buffer."""

    key: str
    name: str
    shape: Shape
    start: int
    stop: int

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.stop].view(self.shape)


class Bucket:
    """Parameters that are gathered and reduced together over the data-parallel axis.

    Blocks read `weights` and add to `grads`; both hold views of the flat buffers while those
    exist. Every `start_` needs its `wait_`, and nothing may touch the buffer between the two.
    """

    def __init__(
        self,
        mesh: Mesh,
        spec: Mapping[str, Any],
        entries: Mapping[str, Entry],
        buffers: Mapping[str, Tensor],
    ) -> None:
        self.name: str = spec["name"]
        self.zero: int = spec["zero"]
        self.scalars: dict[str, Any] = spec["scalars"]
        self.stages = mesh.across(spec["stages"])
        self.weights = {key: buffers[n] for key, n in spec["tensors"].items() if n in buffers}
        self.grads: dict[str, Tensor] = {}
        self._dp = mesh["dp"]
        self._gathering: tuple[Any, Tensor] | None = None
        self._reducing: tuple[Any, Tensor] | None = None

        places = {axis: (mesh[axis].index, mesh[axis].size) for axis in mesh}
        self._slots: list[_Slot] = []
        used = 0
        for key, name in spec["tensors"].items():
            if name not in buffers:
                shape = local_shape(entries[name], places)
                self._slots.append(_Slot(key, name, shape, used, used + math.prod(shape)))
                used = _round_up(self._slots[-1].stop, ALIGNMENT)
        trained = any(entries[slot.name]["role"] == "trainable" for slot in self._slots)
        [dtype] = {entries[slot.name]["dtype"] for slot in self._slots} or {"float32"}

        owners = self._dp if self.zero else Axis()
        self._size = _round_up(used, ALIGNMENT * owners.size)
        length = self._size // owners.size
        self._owned = slice(owners.index * length, (owners.index + 1) * length)

        def zeros(size: int) -> Tensor:
            return torch.zeros(size, dtype=getattr(torch, dtype), device=mesh.device)

        self._whole_weights: Tensor | None = None
        if self.zero < 3:
            self._whole_weights = zeros(self._size)
            self._expose(self.weights, self._whole_weights)
            self.owned_weights = self._whole_weights[self._owned]
        else:
            self.owned_weights = zeros(length)

        self._whole_grads: Tensor | None = None
        self.owned_grads: Tensor | None = None
        if trained and self.zero < 2:
            self._whole_grads = zeros(self._size)
            self._expose(self.grads, self._whole_grads)
            self.owned_grads = self._whole_grads[self._owned]
        elif trained:
            self.owned_grads = zeros(length)

        self.shares = []
        for slot in self._slots:
            start, stop = max(slot.start, self._owned.start), min(slot.stop, self._owned.stop)
            if start < stop:
                entry = entries[slot.name]
                boxes = find_boxes(entry, places, range(start - slot.start, stop - slot.start))
                part = slice(start - self._owned.start, stop - self._owned.start)
                self.shares.append(self._share(mesh, slot.name, entry, boxes, part))

    def start_all_gather(self) -> None:
        """Fetch the other ranks' slices of the weights; at ZeRO 3, into a new buffer."""
        if self.zero and self._size:
            whole = self._whole_weights
            if whole is None:
                whole = self.owned_weights.new_empty(self._size)
            work = all_gather(whole, self.owned_weights, self._dp.group, async_op=True)
            self._gathering = work, whole

    def wait_all_gather(self) -> None:
        if self._gathering:
            (work, whole), self._gathering = self._gathering, None
            work.wait()
            if self.zero == 3:
                self._expose(self.weights, whole)

    def release_weights(self) -> None:
        if self.zero == 3:
            self._hide(self.weights)

    def take_grads(self) -> None:
        """Make a zeroed buffer for one micro-batch's gradients."""
        if self.zero >= 2 and self.owned_grads is not None:
            self._whole_grads = self.owned_grads.new_zeros(self._size)
            self._expose(self.grads, self._whole_grads)

    def start_all_reduce(self) -> None:
        if self._whole_grads is not None and self._dp.size > 1:
            work = dist.all_reduce(self._whole_grads, group=self._dp.group, async_op=True)
            self._reducing = work, self._whole_grads

    def wait_all_reduce(self) -> None:
        if self._reducing:
            (work, _), self._reducing = self._reducing, None
            work.wait()

    def start_reduce_scatter(self) -> None:
        """Sum the gradients over the ranks, in place, each slice at its owner."""
        if (whole := self._whole_grads) is not None:
            summed = whole[self._owned]
            self._reducing = reduce_scatter(summed, whole, self._dp.group, async_op=True), summed
            if self.zero >= 2:
                self._whole_grads = None
                self._hide(self.grads)

    def wait_reduce_scatter(self) -> None:
        if self._reducing and self.owned_grads is not None:
            (work, summed), self._reducing = self._reducing, None
            work.wait()
            if self.zero >= 2:
                self.owned_grads.add_(summed)

    def zero_grads(self) -> None:
        grads = self._whole_grads if self.zero < 2 else self.owned_grads
        if grads is not None:
            grads.zero_()

    def _share(self, mesh: Mesh, name: str, entry: Entry, boxes: list[Box], part: slice) -> Share:
        grads = self.owned_grads if entry["role"] == "trainable" else None
        cut_along = {"pp", *entry["shards"], *(["dp"] if self.zero else [])}
        return Share(
            name,
            entry,
            boxes,
            weights=self.owned_weights[part],
            grads=None if grads is None else grads[part],
            replicas=(self.stages, *(mesh[axis] for axis in mesh if axis not in cut_along)),
        )

    def _expose(self, views: dict[str, Tensor], flat: Tensor) -> None:
        views.update((slot.key, slot.view(flat)) for slot in self._slots)

    def _hide(self, views: dict[str, Tensor]) -> None:
        for slot in self._slots:
            views.pop(slot.key, None)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
