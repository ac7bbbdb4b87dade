"""Expert parallelism: each row travels to the rank that holds its expert, and its result returns.

The ranks first tell each other their counts, so an all-to-all carries the rows and no padding.
`routes` is [2, ranks, experts on a rank], on the host: the rows that this rank sends to each of
the group's experts, and those that each rank sends to each of this one's.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .experts import has_values
from .mesh import Axis
from .shards import Pending
from .syncs import sync


def exchange_counts(counts: Tensor, device: torch.device, axis: Axis) -> Tensor:
    """The routes, given this rank's number of rows for each expert."""
    with sync("experts"):
        routes = counts.view(axis.size, -1).repeat(2, 1, 1).to(device)
        dist.all_to_all_single(routes[1], routes[0], group=axis.group)
        return routes if routes.is_meta else routes.cpu()


def send_rows(rows: Tensor, routes: Tensor, axis: Axis, async_op: bool = False) -> Any:
    """Takes rows sorted by expert. Gives those for this rank's experts, sorted by their sender."""
    mine, theirs = _read(routes, rows)
    return _all_to_all(rows, mine, theirs, axis, async_op)


def return_rows(rows: Tensor, routes: Tensor, axis: Axis, async_op: bool = False) -> Any:
    """The inverse of `send_rows`, and so its backward."""
    mine, theirs = _read(routes, rows)
    return _all_to_all(rows, theirs, mine, axis, async_op)


def group_by_expert(rows: Tensor, routes: Tensor) -> Tensor:
    """Bring together the rows that different ranks have sent to one expert."""
    return _transposed(rows, _read(routes, rows)[1])


def group_by_sender(rows: Tensor, routes: Tensor) -> Tensor:
    """The inverse of `group_by_expert`, and so its backward."""
    return _transposed(rows, _read(routes, rows)[1].T)


def _all_to_all(
    rows: Tensor, sent: np.ndarray, received: np.ndarray, axis: Axis, async_op: bool
) -> Any:
    rows, out = rows.contiguous(), rows.new_empty(int(received.sum()), rows.shape[1])
    sizes = received.sum(1).tolist(), sent.sum(1).tolist()
    work = dist.all_to_all_single(out, rows, *sizes, group=axis.group, async_op=async_op)
    return Pending(work, rows, lambda: out) if async_op else out


def _transposed(rows: Tensor, lengths: np.ndarray) -> Tensor:
    """The rows are a table of runs, line after line. They come out column after column."""
    runs, width = rows.split(lengths.flatten().tolist()), lengths.shape[1]
    return torch.cat([run for column in range(width) for run in runs[column::width]])


def _read(routes: Tensor, rows: Tensor) -> np.ndarray:
    """A dry run has no routes, and deals the rows out evenly."""
    if has_values(routes):
        return routes.numpy()
    edges = np.linspace(0, len(rows), routes[0].numel() + 1, dtype=np.int64)
    return np.broadcast_to(np.diff(edges).reshape(routes.shape[1:]), routes.shape)
