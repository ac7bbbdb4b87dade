"""Collectives on flat, contiguous tensors, with no temporary the size of the data on any backend.

In an all-gather or a reduce-scatter, the longer tensor is one of the shorter for each rank. gloo's
own forms of these copy all of it first, so there they are made of sends and receives.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

_RENAMED = hasattr(dist, "all_gather_single")  # torch 2.13 deprecates the older names
ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"

INBOX = 2**21
"""The most elements that a reduce-scatter over gloo receives before it adds them.

Each message costs a handshake, which outweighs what smaller pieces gain in the cache.
"""


class _Batch:
    """Transfers that are awaited as one."""

    def __init__(self, works: Sequence[Any] = ()) -> None:
        self._works = works

    def wait(self) -> None:
        for work in self._works:
            work.wait()


class _Adding:
    """An exchange, and the sum that follows it."""

    def __init__(self, batch: _Batch, sums: Tensor, terms: Tensor) -> None:
        self._batch, self._sums, self._terms = batch, sums, terms

    def wait(self) -> None:
        self._batch.wait()
        self._sums.add_(self._terms)


def scatters_at_once(group: Any) -> bool:
    """Whether a reduce-scatter is done when it returns: over gloo, the caller does the sums."""
    return dist.get_backend(group) == "gloo"


def all_gather(output: Tensor, input: Tensor, group: Any, async_op: bool = False) -> Any:
    """Fill `output` with every rank's `input`, which may be this rank's slice of `output`."""
    if dist.get_backend(group) != "gloo":
        return getattr(dist, ALL_GATHER)(output, input, group=group, async_op=async_op)
    own, others = _slices(output, group)
    own.copy_(input)
    batch = _exchange(dict.fromkeys(others, input), others, group)
    return batch if async_op else batch.wait()


def reduce_scatter(output: Tensor, input: Tensor, group: Any, async_op: bool = False) -> Any:
    """Sum `input` over the ranks and put this rank's slice in `output`, which may be that slice."""
    if not scatters_at_once(group):
        return getattr(dist, REDUCE_SCATTER)(output, input, group=group, async_op=async_op)
    own, others = _slices(input, group)
    output.copy_(own)
    length = max(1, min(len(output), INBOX // len(others)))
    inbox = input.new_empty(len(others), length)
    for start in range(0, len(output), length):
        sums = output[start : start + length]
        sent = {peer: theirs[start : start + length] for peer, theirs in others.items()}
        received = dict(zip(others, inbox[:, : len(sums)], strict=True))
        _exchange(sent, received, group).wait()
        for terms in received.values():
            sums.add_(terms)
    return _Batch() if async_op else None


def all_to_all(output: Tensor, input: Tensor, group: Any, async_op: bool = False) -> Any:
    """Send each rank its slice of `input`, and fill each slice of `output` from its rank."""
    return dist.all_to_all_single(output, input, group=group, async_op=async_op)


def shift(output: Tensor, input: Tensor, group: Any) -> _Batch:
    """Start sending `input` to the next rank of a ring, and filling `output` from the previous."""
    ranks = dist.get_process_group_ranks(group)
    place = ranks.index(dist.get_rank())
    return _exchange({ranks[(place + 1) % len(ranks)]: input}, {ranks[place - 1]: output}, group)


def scatter_into(sums: Tensor, input: Tensor, group: Any, *, add: bool) -> _Adding:
    """Start a reduce-scatter over gloo that may add to `sums`, and has no inbox.

    Once this rank's own slice of `input` has been counted, the others' terms arrive in its place.
    They come one rank at a time, so only the last is still on its way when this returns.
    """
    own, others = _slices(input, group)
    later_first = sorted(others, key=lambda peer: peer < dist.get_rank())
    if add:
        sums.add_(own)
    inbox = own if add else sums
    for target, source in zip(later_first, reversed(later_first), strict=True):
        work = _Adding(_exchange({target: others[target]}, {source: inbox}, group), sums, own)
        if target != later_first[-1]:
            work.wait()
        inbox = own
    return work


def _slices(whole: Tensor, group: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's slice, and the others' by their global rank."""
    ranks = dist.get_process_group_ranks(group)
    slices = dict(zip(ranks, whole.tensor_split(len(ranks)), strict=True))
    return slices.pop(dist.get_rank()), slices


def _exchange(send: dict[int, Tensor], receive: dict[int, Tensor], group: Any) -> _Batch:
    operations = [dist.P2POp(dist.irecv, tensor, peer, group) for peer, tensor in receive.items()]
    operations += [dist.P2POp(dist.isend, tensor, peer, group) for peer, tensor in send.items()]
    return _Batch(dist.batch_isend_irecv(operations))
