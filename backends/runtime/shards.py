"""Moving an activation between its whole form and the shards of the ranks of one mesh axis."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import collectives
from .mesh import Axis


@dataclass(frozen=True)
class Tiling:
    """Dimension `dim` is `repeats` copies of a row of segments, and segment `k` is `units` units
    of `widths[k]` elements. A rank holds the same range of units of each segment, padded to equal
    length."""

    dim: int
    units: int
    widths: tuple[int, ...] = (1,)
    repeats: int = 1

    def segments(self, x: Tensor) -> list[Tensor]:
        """Views of a whole tensor or a shard as [before, units, width and after], one for each."""
        units = x.shape[self.dim] // (self.repeats * sum(self.widths))
        rows = x.unflatten(self.dim, (self.repeats, -1))
        pieces = rows.split([units * width for width in self.widths], self.dim + 1)
        before = x.shape[: self.dim].numel() * self.repeats
        after = x.shape[self.dim + 1 :].numel()  # A rank's experts may have got no rows.
        return [
            p.reshape(before, units, w * after) for p, w in zip(pieces, self.widths, strict=True)
        ]

    def shape(self, like: Tensor, units: int) -> tuple[int, ...]:
        length = self.repeats * units * sum(self.widths)
        return *like.shape[: self.dim], length, *like.shape[self.dim + 1 :]

    def is_rank_major(self, like: Tensor) -> bool:
        """Whether the whole tensor is its shards end to end, as a collective has them."""
        return like.shape[: self.dim].numel() == self.repeats == len(self.widths) == 1

    def join(self, segments: list[Tensor], like: Tensor) -> Tensor:
        rows = [segment.flatten(1) for segment in segments]
        joined = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        return joined.reshape(self.shape(like, segments[0].shape[1]))


def take_shard(x: Tensor, axis: Axis, tiling: Tiling) -> Tensor:
    """A copy, so that the shard does not keep the whole tensor alive."""
    shard = x.new_zeros(_shard_shape(x, axis, tiling))
    for part, whole in zip(tiling.segments(shard), tiling.segments(x), strict=True):
        units = part.shape[1]
        own = whole[:, axis.index * units : (axis.index + 1) * units]
        part[:, : own.shape[1]] = own
    return shard


class Pending:
    """A collective in flight. It keeps what is being sent alive until `wait` gives the result."""

    def __init__(self, work: Any, sent: Tensor, result: Callable[[], Tensor]) -> None:
        self._held = [(work, sent, result)]

    def wait(self) -> Tensor:
        work, _, result = self._held.pop()
        work.wait()
        return result()


def all_gather(shard: Tensor, axis: Axis, tiling: Tiling, async_op: bool = False) -> Any:
    """The whole tensor or, with `async_op`, a `Pending` one."""
    by_rank = shard.new_empty(axis.size, *shard.shape)
    bytewise = not shard.is_floating_point()  # NCCL lacks some integer types; a gather only copies
    dtype = torch.uint8 if bytewise else shard.dtype
    sent = shard.contiguous().view(-1).view(dtype)
    work = collectives.all_gather(by_rank.view(-1).view(dtype), sent, axis.group, async_op)
    if async_op:
        return Pending(work, sent, partial(_assemble, by_rank, tiling))
    del sent
    return _assemble(by_rank, tiling)


def _assemble(by_rank: Tensor, tiling: Tiling) -> Tensor:
    shard = by_rank[0]
    shape = tiling.shape(shard, tiling.units)
    if tiling.is_rank_major(shard):
        return by_rank.view(-1)[: math.prod(shape)].view(shape)
    whole = shard.new_empty(shape)
    for in_whole, in_shards in _matching(whole, by_rank, tiling):
        in_whole.copy_(in_shards)
    return whole


def reduce_scatter(x: Tensor, axis: Axis, tiling: Tiling, async_op: bool = False) -> Any:
    """This rank's shard of the sum or, with `async_op`, a `Pending` one."""
    shard = x.new_empty(_shard_shape(x, axis, tiling))
    is_padded = tiling.units % axis.size != 0
    if tiling.is_rank_major(x) and not is_padded:
        by_rank = x.contiguous()
    else:
        by_rank = (x.new_zeros if is_padded else x.new_empty)(axis.size, *shard.shape)
        for in_whole, in_shards in _matching(x, by_rank, tiling):
            in_shards.copy_(in_whole)
    work = collectives.reduce_scatter(shard.view(-1), by_rank.view(-1), axis.group, async_op)
    return Pending(work, by_rank, lambda: shard) if async_op else shard


def mask_padding(shard: Tensor, axis: Axis, tiling: Tiling, fill: float = 0.0) -> Tensor:
    """Overwrite the units that only pad this rank's shard. Most ranks have none."""
    parts = tiling.segments(shard)
    units = parts[0].shape[1]
    real = max(tiling.units - axis.index * units, 0)
    if real >= units:
        return shard
    padding = (torch.arange(units, device=shard.device) >= real).unsqueeze(-1)
    return tiling.join([part.masked_fill(padding, fill) for part in parts], shard)


def _shard_shape(whole: Tensor, axis: Axis, tiling: Tiling) -> tuple[int, ...]:
    return tiling.shape(whole, -(-tiling.units // axis.size))


def _matching(whole: Tensor, by_rank: Tensor, tiling: Tiling) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of views that hold the same elements, in a whole tensor and in its stacked shards."""
    stacked = replace(tiling, dim=tiling.dim + 1).segments(by_rank)
    for segment, shards in zip(tiling.segments(whole), stacked, strict=True):
        shards = shards.unflatten(0, (len(by_rank), -1)).transpose(0, 1)
        units = shards.shape[2]
        full, left = divmod(tiling.units, units)
        yield segment[:, : full * units].unflatten(1, (full, units)), shards[:, :full]
        if left:
            yield segment[:, full * units :], shards[:, full, :left]
