"""The two collectives whose names differ between torch releases.

Both take flat, contiguous tensors, the longer being one of the shorter for each rank of the group.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

_RENAMED = hasattr(dist, "all_gather_single")  # torch 2.13 deprecates the older names
_ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"


def all_gather(output: Tensor, input: Tensor, group: Any, async_op: bool = False) -> Any:
    """Fill `output` with every rank's `input`, which may be this rank's slice of `output`."""
    return getattr(dist, _ALL_GATHER)(output, input, group=group, async_op=async_op)


def reduce_scatter(output: Tensor, input: Tensor, group: Any, async_op: bool = False) -> Any:
    """Sum `input` over the ranks and put this rank's slice in `output`, which may be that slice."""
    return getattr(dist, _REDUCE_SCATTER)(output, input, group=group, async_op=async_op)
