"""What a value's type leaves out: the allocation that it lies in, and its strides there."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from shardwright.ir.graph import Value


@dataclass(eq=False)
class Storage:
    """One allocation. Views share it."""

    nbytes: int


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: Storage | None
    """None where the block does not own the memory: a weight's, a constant's or the batch's."""

    def merges(self, end: int) -> bool:
        """Whether the dimensions before `end` can be flattened without a copy."""
        dims = [dim for dim in range(len(self.shape))[:end] if self.shape[dim] > 1]
        pairs = pairwise(dims)
        return all(self.strides[a] == self.strides[b] * self.shape[b] for a, b in pairs)

    @property
    def is_contiguous(self) -> bool:
        steps = [step for step, size in zip(self.strides, self.shape, strict=True) if size > 1]
        return self.merges(len(self.shape)) and steps[-1:] in ([], [1])

    @property
    def order(self) -> list[int]:
        """The dimensions, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def fresh(value: Value, order: Sequence[int] | None = None, nbytes: int | None = None) -> Tensor:
    """A new allocation, contiguous unless its dimensions have another `order`."""
    storage = Storage(value.type.nbytes if nbytes is None else nbytes)
    return Tensor(value.shape, dense_strides(value.shape, order), storage)


def borrowed(value: Value) -> Tensor:
    return Tensor(value.shape, dense_strides(value.shape), None)
