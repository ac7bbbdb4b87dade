"""Moving an activation between its whole form and the shards of the ranks of one mesh axis."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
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
        return [piece.reshape(before, units, -1) for piece in pieces]

    def join(self, segments: list[Tensor], like: Tensor) -> Tensor:
        rows = [segment.flatten(1) for segment in segments]
        joined = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        return joined.reshape(*like.shape[: self.dim], -1, *like.shape[self.dim + 1 :])


def take_shard(x: Tensor, axis: Axis, tiling: Tiling) -> Tensor:
    return tiling.join([_deal(part, axis)[axis.index] for part in tiling.segments(x)], x)


def all_gather(shard: Tensor, axis: Axis, tiling: Tiling) -> Tensor:
    gathered = shard.new_empty(axis.size, *shard.shape)
    flat = gathered.view(-1), shard.contiguous().view(-1)
    if not shard.is_floating_point():  # NCCL lacks some integer types, and a gather only copies
        flat = flat[0].view(torch.uint8), flat[1].view(torch.uint8)
    collectives.all_gather(*flat, axis.group)
    by_rank = [tiling.segments(one) for one in gathered]
    whole = [torch.cat(parts, 1)[:, : tiling.units] for parts in zip(*by_rank, strict=True)]
    return tiling.join(whole, shard)


def reduce_scatter(x: Tensor, axis: Axis, tiling: Tiling) -> Tensor:
    dealt = [_deal(part, axis) for part in tiling.segments(x)]
    by_rank = torch.stack([tiling.join(list(parts), x) for parts in zip(*dealt, strict=True)])
    shard = x.new_empty(by_rank.shape[1:])
    collectives.reduce_scatter(shard.view(-1), by_rank.contiguous().view(-1), axis.group)
    return shard


def mask_padding(shard: Tensor, axis: Axis, tiling: Tiling, fill: float = 0.0) -> Tensor:
    """Overwrite the units that only pad this rank's shard. Most ranks have none."""
    parts = tiling.segments(shard)
    units = parts[0].shape[1]
    real = max(tiling.units - axis.index * units, 0)
    if real >= units:
        return shard
    padding = (torch.arange(units, device=shard.device) >= real).unsqueeze(-1)
    return tiling.join([part.masked_fill(padding, fill) for part in parts], shard)


def _deal(segment: Tensor, axis: Axis) -> tuple[Tensor, ...]:
    """Each rank's units of a whole segment."""
    missing = -segment.shape[1] % axis.size
    return (F.pad(segment, (0, 0, 0, missing)) if missing else segment).chunk(axis.size, 1)
