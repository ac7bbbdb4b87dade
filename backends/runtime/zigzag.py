"""A sequence on the ranks of an axis, and the collectives that bring its positions together.

A rank holds two runs of positions. The first runs lie in the order of the ranks, and the second
ones follow in the opposite order, so that under a causal mask all ranks have the same work:

    positions   0 1   2 3   4 5 | 6 7   8 9   10 11
    rank         0     1     2  |  2     1      0
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from . import collectives
from .mesh import Axis


def first_run(held: int) -> int:
    """The length of the first run, on a rank that holds so many positions."""
    return held // 2


def own_positions(length: int, device: torch.device, axis: Axis) -> Tensor:
    """The places in a sequence of `length` that this rank holds, in rising order."""
    runs = _runs(length // axis.size, axis.size, axis.index)
    return torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])


def gather_positions(x: Tensor, dim: int, axis: Axis) -> Tensor:
    by_rank = x.new_empty(axis.size, *x.shape)
    collectives.all_gather(by_rank.view(-1), x.contiguous().view(-1), axis.group)
    return joined(by_rank, dim)


def scatter_positions(x: Tensor, dim: int, axis: Axis) -> Tensor:
    """This rank's positions of the sum over the ranks."""
    by_rank = _dealt(x, dim, axis.size)
    own = torch.empty_like(by_rank[0])
    collectives.reduce_scatter(own.view(-1), by_rank.view(-1), axis.group)
    return own


def sum_parts(x: Tensor, axis: Axis) -> Tensor:
    """A sum over all positions, from that over this rank's."""
    total = x.clone()
    dist.all_reduce(total, group=axis.group)
    return total


def to_heads(x: Tensor, group: int, axis: Axis) -> Tensor:
    """From all heads at this rank's positions to this rank's heads at all positions.

    `x` is [batch, heads, positions, features]. Heads go to the ranks in turn, `group` at a time.
    """
    by_rank = x.transpose(1, 2).unflatten(2, (-1, axis.size, group)).movedim(3, 0)
    return joined(_swapped(by_rank.contiguous(), axis), 1).flatten(2, 3).transpose(1, 2)


def to_positions(x: Tensor, group: int, axis: Axis) -> Tensor:
    """The way back from `to_heads`."""
    by_rank = _swapped(_dealt(x.transpose(1, 2), 1, axis.size), axis)
    heads = by_rank.unflatten(3, (-1, group)).movedim(0, 3)
    return heads.contiguous().flatten(2, 4).transpose(1, 2)


def joined(by_rank: Tensor, dim: int) -> Tensor:
    """The whole sequence, from the stacked parts of all ranks. `dim` counts in a part."""
    ranks, *shape = by_rank.shape
    shape[dim] *= ranks
    whole = by_rank.new_empty(shape)
    for in_whole, in_part in _matching(whole, by_rank, dim):
        in_whole.copy_(in_part)
    return whole


def _dealt(whole: Tensor, dim: int, ranks: int) -> Tensor:
    shape = list(whole.shape)
    shape[dim] //= ranks
    by_rank = whole.new_empty(ranks, *shape)
    for in_whole, in_part in _matching(whole, by_rank, dim):
        in_part.copy_(in_whole)
    return by_rank


def _swapped(by_rank: Tensor, axis: Axis) -> Tensor:
    received = torch.empty_like(by_rank)
    collectives.all_to_all(received.view(-1), by_rank.view(-1), axis.group)
    return received


def _runs(held: int, ranks: int, index: int) -> tuple[range, range]:
    first = first_run(held)
    end = held * ranks - index * (held - first)
    return range(index * first, (index + 1) * first), range(end - (held - first), end)


def _matching(whole: Tensor, by_rank: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of views that hold the same positions, in a whole tensor and in its stacked parts."""
    for index in range(len(by_rank)):
        start = 0
        for run in _runs(by_rank.shape[dim + 1], len(by_rank), index):
            part = by_rank[index].narrow(dim, start, len(run))
            yield whole.narrow(dim, run.start, len(run)), part
            start += len(run)
