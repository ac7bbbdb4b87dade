"""Attention over a sequence that lies in zigzag: keys and values go round the ranks.

In each turn a rank attends to the keys that it holds, while the next ones arrive. The turns'
results are weighed by their log-sum-exps, and are added up in fp32 as their gradients are.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import attention, collectives
from .attention import Stats
from .mesh import Axis
from .zigzag import first_run


class _Turn(NamedTuple):
    """The part of the scores that no causal mask hides."""

    queries: slice = slice(None)
    keys: slice = slice(None)
    causal: bool = False


def _turn(number: int, held: int, axis: Axis, causal: bool) -> _Turn:
    """Another rank's keys leave half of the scores, whichever rank that is."""
    if not (causal and number):
        return _Turn(causal=causal)
    if number <= axis.index:  # An earlier rank's first run precedes both of this one's.
        return _Turn(keys=slice(first_run(held)))
    return _Turn(queries=slice(first_run(held), None))


def forward(
    q: Tensor, k: Tensor, v: Tensor, axis: Axis, *, scale: float, causal: bool = False
) -> tuple[Tensor, Stats]:
    parcel, spare = _Parcel(k), _Parcel(k)
    parcel.fill(k, v)
    for number in range(axis.size):
        wait = parcel.pass_on(spare, axis, pair=number + 1 < axis.size, sums=False)
        rows, columns, is_causal = _turn(number, q.shape[2], axis, causal)
        inputs = q[:, :, rows], *parcel.pair[:, :, :, columns]
        part, stats = attention.forward(*inputs, scale=scale, causal=is_causal)
        log_sums = attention.log_sums_in(stats, part)
        if number == 0:
            out, total = part.float(), log_sums.contiguous()
        else:
            _merge(out[:, :, rows], total[:, :, rows], part, log_sums)
        del part, stats
        wait()
        parcel, spare = spare, parcel
    return out.to(q.dtype), (total,)


def _merge(out: Tensor, total: Tensor, part: Tensor, log_sums: Tensor) -> None:
    share = torch.sigmoid(log_sums - total).unsqueeze(-1)
    out.mul_(1 - share).addcmul_(part, share)
    total.copy_(torch.logaddexp(total, log_sums))


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Stats,
    axis: Axis,
    *,
    scale: float,
    causal: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients that other ranks have of some keys follow those a turn behind, and so home."""
    parcel, spare = _Parcel(k, with_sums=True), _Parcel(k, with_sums=True)
    parcel.fill(k, v)
    for number in range(axis.size):
        wait = parcel.pass_on(spare, axis, pair=number + 1 < axis.size, sums=number > 1)
        rows, columns, is_causal = _turn(number, q.shape[2], axis, causal)
        queries, (keys, values) = q[:, :, rows], parcel.pair[:, :, :, columns]
        # cuDNN needs an output without gaps.
        result = out[:, :, rows].clone() if rows.start else out
        known = attention.stats_of(stats[0][:, :, rows], queries, keys, is_causal)
        terms = attention.backward(
            dy[:, :, rows],
            queries,
            keys,
            values,
            None,
            result,
            known,
            scale=scale,
            causal=is_causal,
        )
        wait()
        parcel, spare = spare, parcel
        if number == 0:
            dq, dk, dv = terms[0].float(), terms[1], terms[2]
        else:
            dq[:, :, rows].add_(terms[0])
            if number == 1:
                parcel.sums.zero_()
            parcel.sums[0, :, :, columns].add_(terms[1])
            parcel.sums[1, :, :, columns].add_(terms[2])
        del terms, result
    parcel.pass_on(spare, axis, pair=False, sums=True)()
    return dq.to(q.dtype), dk.add_(spare.sums[0]), dv.add_(spare.sums[1])


class _Parcel:
    """Keys and values and, before them, their gradients in fp32, as the bytes of one message."""

    def __init__(self, k: Tensor, *, with_sums: bool = False) -> None:
        self._middle = 2 * k.numel() * torch.float32.itemsize * with_sums
        self.data = k.new_empty(self._middle + 2 * k.nbytes, dtype=torch.uint8)
        self.sums = self.data[: self._middle].view(torch.float32).view(-1, *k.shape)
        self.pair = self.data[self._middle :].view(k.dtype).view(2, *k.shape)

    def fill(self, k: Tensor, v: Tensor) -> None:
        self.pair[0], self.pair[1] = k, v

    def pass_on(self, inbox: Self, axis: Axis, *, pair: bool, sums: bool) -> Callable[[], None]:
        """Start sending these parts, and receiving the same of another. Returns the wait."""
        if not (pair or sums):
            return lambda: None
        span = slice(0 if sums else self._middle, None if pair else self._middle)
        return collectives.shift(inbox.data[span], self.data[span], axis.group).wait
