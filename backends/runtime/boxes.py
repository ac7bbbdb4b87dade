"""Where the elements that a rank owns lie in the unsharded tensor.

A tensor is cut twice: along dimensions, as its entry's `shards` say, into a local tensor, and
then by ZeRO into a range of that tensor's flattened elements. Boxes undo both cuts, which makes
starting weights and checkpoints independent of the layout.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .layout import Entry

Shape = tuple[int, ...]
Places = Mapping[str, tuple[int, int]]
"""For each mesh axis, this rank's index and the number of ranks."""


@dataclass(frozen=True)
class Box:
    """A rectangular part of the unsharded tensor, and its place in a rank's flat range."""

    offsets: Shape
    sizes: Shape
    start: int
    strides: Shape

    def view(self, flat: Tensor) -> Tensor:
        """The box's elements in `flat`, which holds the range: weights, say, or their moments."""
        return flat[self.start :].as_strided(self.sizes, self.strides)


class _Run(NamedTuple):
    """Indices along one dimension that are consecutive both locally and in the whole tensor."""

    local: int
    whole: int
    length: int


def local_shape(entry: Entry, places: Places) -> Shape:
    """The shape on each rank, padding included."""
    shape = list(entry["shape"])
    for axis, tiling in entry["shards"].items():
        units = -(-tiling["units"] // places[axis][1])
        shape[tiling["dim"]] = tiling["repeats"] * units * sum(tiling["widths"])
    return tuple(shape)


def find_boxes(entry: Entry, places: Places, elements: range) -> list[Box]:
    """The boxes that `elements` of the flattened local tensor make up. Padding is in none."""
    shape = local_shape(entry, places)
    runs = [[_Run(0, 0, size)] for size in shape]
    for axis, tiling in entry["shards"].items():
        runs[tiling["dim"]] = _tiling_runs(tiling, *places[axis])

    strides = _strides(shape)
    boxes = []
    for block in _blocks(shape, elements.start, elements.stop):
        for sides in itertools.product(*map(_clip, runs, block)):
            first = sum(side.local * stride for side, stride in zip(sides, strides, strict=True))
            offsets = tuple(side.whole for side in sides)
            sizes = tuple(side.length for side in sides)
            boxes.append(Box(offsets, sizes, first - elements.start, strides))
    return boxes


def whole_box(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape), 0, _strides(shape))


def _strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _tiling_runs(tiling: Mapping[str, Any], index: int, ranks: int) -> list[_Run]:
    """The dimension is a row of segments, repeated; a rank holds the same units of each one."""
    units = tiling["units"]
    local_units = -(-units // ranks)
    first = index * local_units
    held = min(local_units, units - first)  # the other local units are padding
    runs = []
    local = whole = 0
    for width in list(tiling["widths"]) * tiling["repeats"]:
        if held > 0:
            runs.append(_Run(local, whole + first * width, held * width))
        local += local_units * width
        whole += units * width
    return runs


def _blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cut a flat range into rectangles: the end of one row, whole rows, the start of another."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = shape[1:]
    row_size = math.prod(inner)
    while start < stop:
        row, offset = divmod(start, row_size)
        rows = 0 if offset else (stop - start) // row_size
        if rows:
            yield range(row, row + rows), *map(range, inner)
            start += rows * row_size
        else:
            length = min(row_size - offset, stop - start)
            for block in _blocks(inner, offset, offset + length):
                yield range(row, row + 1), *block
            start += length


def _clip(runs: Sequence[_Run], span: range) -> Iterator[_Run]:
    for run in runs:
        start, stop = max(run.local, span.start), min(run.local + run.length, span.stop)
        if start < stop:
            yield _Run(start, run.whole + start - run.local, stop - start)
