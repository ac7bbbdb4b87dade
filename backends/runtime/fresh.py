"""Fresh weights: replays what the model's constructor did, for any box of a tensor.

A tensor is cut into tiles by its shape alone, and each tile has its own random numbers. A rank
draws only the tiles that its box touches, and gets the same values in every layout.

A recipe is a list of steps. `op` is a key of `FILLS`, or a pointwise method of a tensor, and
takes the numbers in `args`. `box` limits a step to a [start, stop) range in each dimension.
`stream` names a step's random numbers; steps that share it are copies of each other.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

# Changing either changes every fresh weight.
TILE_ELEMENTS = 2**15
TILE_WIDTH = 256

Box = tuple[range, ...]
Step = dict[str, Any]


def replay(steps: Sequence[Step], seed: int, shape: Sequence[int], box: Box) -> torch.Tensor:
    """The values in `box` of a tensor of `shape`, in fp32."""
    result = torch.empty([len(side) for side in box], dtype=torch.float32)
    for tile in _tiles(shape, box):
        values = torch.empty([len(side) for side in tile], dtype=torch.float32)
        for step in steps:
            part = _overlap(tile, [range(*ends) for ends in step["box"]]) if "box" in step else tile
            if all(part):
                _apply(step, values[_within(part, tile)], part, seed)
        wanted = _overlap(tile, box)
        result[_within(wanted, box)] = values[_within(wanted, tile)]
    return result


def _apply(step: Step, values: torch.Tensor, place: Box, seed: int) -> None:
    if fill := FILLS.get(step["op"]):
        fill(values, place, f"{seed} {step.get('stream')}", *step["args"])
    else:
        getattr(values, step["op"] + "_")(*step["args"])


def _constant(values: torch.Tensor, place: Box, stream: str, value: float) -> None:
    values.fill_(value)


def _eye(values: torch.Tensor, place: Box, stream: str) -> None:
    rows, columns = place
    values.zero_().diagonal(rows.start - columns.start).fill_(1)


def _normal(values: torch.Tensor, place: Box, stream: str, mean: float, std: float) -> None:
    drawn = _generator(stream, place).standard_normal(values.shape, dtype=np.float32)
    values.copy_(torch.from_numpy(drawn)).mul_(std).add_(mean)


def _uniform(values: torch.Tensor, place: Box, stream: str, low: float, high: float) -> None:
    drawn = _generator(stream, place).random(values.shape, dtype=np.float32)
    values.copy_(torch.from_numpy(drawn)).mul_(high - low).add_(low)


FILLS: dict[str, Callable[..., None]] = {
    "constant": _constant,
    "eye": _eye,
    "normal": _normal,
    "uniform": _uniform,
}


def _generator(stream: str, place: Box) -> np.random.Generator:
    # PyTorch's CPU generator keeps 32 bits of its seed, so among the millions of tiles of a
    # large model some would be twins.
    name = f"{stream} {[side.start for side in place]}"
    digest = hashlib.sha256(name.encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(digest[:16], "little")))


def _tiles(shape: Sequence[int], box: Box) -> Iterator[Box]:
    """The tiles that `box` touches: near square, so that rows and columns are both cheap."""
    if not all(box):
        return iter(())
    sides: list[list[range]] = []
    room = TILE_ELEMENTS
    for dim in reversed(range(len(shape))):
        size = shape[dim]
        step = min(size, room, TILE_WIDTH if dim else room)
        room //= step
        starts = range(box[dim].start // step * step, box[dim].stop, step)
        sides.insert(0, [range(start, min(start + step, size)) for start in starts])
    return itertools.product(*sides)


def _overlap(a: Sequence[range], b: Sequence[range]) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(
        slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)
    )
