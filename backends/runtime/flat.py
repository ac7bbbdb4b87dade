"""Where each parameter lies in a bucket's flat buffer, and which parts of it a rank owns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .boxes import Box, Places, Shape, find_boxes, local_shape
from .layout import Entry
from .mesh import Axis
from .stores import Part

ALIGNMENT = 16
"""Tensors and slices start at multiples of this many elements, for vector loads."""


@dataclass(frozen=True, eq=False)
class Share:
    """A part of one tensor that this rank initialises, updates and saves. At most a page long."""

    name: str
    entry: Entry
    boxes: list[Box]
    weights: Part
    """The master weights, if it has any. `boxes` say where they lie in the unsharded tensor."""
    grads: Part | None = None
    """Laid out like `weights`; None unless the tensor is trained."""
    replicas: tuple[Axis, ...] = ()
    """The axes along which other ranks own the very same part."""


@dataclass(frozen=True)
class _Slot:
    key: str
    name: str
    shape: Shape
    start: int
    stop: int


class Flat:
    """Trained parameters come first, so that the optimizer's moments can end where they do."""

    def __init__(
        self,
        tensors: Mapping[str, str],
        entries: Mapping[str, Entry],
        places: Places,
        owners: Axis,
        joined: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`joined` names further views, each of several tensors that lie end to end."""
        self._entries, self._places = entries, places
        self._slots: list[_Slot] = []
        used = trained = 0
        for key in sorted(tensors, key=lambda key: entries[tensors[key]]["role"] != "trainable"):
            entry = entries[tensors[key]]
            shape = local_shape(entry, places)
            self._slots.append(_Slot(key, tensors[key], shape, used, used + math.prod(shape)))
            used = _round_up(self._slots[-1].stop, ALIGNMENT)
            trained = used if entry["role"] == "trainable" else trained

        self.spans = {slot.name: slice(slot.start, slot.stop) for slot in self._slots}
        slots = {slot.key: slot for slot in self._slots}
        self._views = self._slots + [
            _join(key, [slots[part] for part in parts]) for key, parts in (joined or {}).items()
        ]
        self.size = _round_up(used, ALIGNMENT * owners.size)
        self.length = self.size // owners.size
        self.owned = slice(owners.index * self.length, (owners.index + 1) * self.length)
        self.is_trained = any(entries[name]["role"] == "trainable" for name in tensors.values())
        self.trained_length = min(self.length, max(0, trained - self.owned.start))

    def expose(self, views: dict[str, Tensor], whole: Tensor) -> None:
        views.update((s.key, whole[s.start : s.stop].view(s.shape)) for s in self._views)

    def hide(self, views: dict[str, Tensor]) -> None:
        for slot in self._views:
            views.pop(slot.key, None)

    def parts(self, page: int) -> Iterator[tuple[str, list[Box], slice]]:
        """The owned slice, cut at each parameter and each page: name, boxes, place in the slice."""
        for slot in self._slots:
            offset = self.owned.start - slot.start
            start, end = max(0, -offset), min(slot.stop - self.owned.start, self.length)
            while start < end:
                stop = min(end, _round_up(start + 1, page))
                elements = range(start + offset, stop + offset)
                boxes = find_boxes(self._entries[slot.name], self._places, elements)
                yield slot.name, boxes, slice(start, stop)
                start = stop


def _join(key: str, parts: Sequence[_Slot]) -> _Slot:
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return _Slot(key, key, shape, parts[0].start, parts[-1].stop)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
