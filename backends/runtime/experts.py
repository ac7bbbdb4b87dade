"""A mixture of experts, in three steps: sort the tokens by expert, multiply, and combine.

Each token gives one row for each expert that it chose, and an expert's rows lie together. So no
token is dropped and none is padding. Nothing here adds in an order that may differ between runs.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gpus, kernels
from .gradients import Gradients
from .syncs import sync

READ_COUNTS = ("sort_by_expert", "grouped_linear", "grouped_outer", "grouped_sum")
"""The functions that return tensors, and that no graph of torch.compile can hold."""


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The row of each choice in `chosen`, and on the host each expert's number of rows."""
    by_expert, order = chosen.flatten().sort(stable=True)
    firsts = torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device))
    places, counts = _inverse(order).view(chosen.shape), firsts.diff()
    with sync("experts"):
        return places, counts if counts.is_meta else counts.cpu()


def spread_rows(x: Tensor, places: Tensor) -> Tensor:
    """Copy each token to its rows."""
    return x.index_select(0, _inverse(places.flatten()) // places.shape[1])


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's rows. Without weights, the backward of `spread_rows`."""
    weights = None if weights is None else weights.to(rows.dtype)
    return F.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)


def combine_rows_backward(
    dy: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the rows and of the weights."""
    order = _inverse(places.flatten())
    d_rows = dy.index_select(0, order // places.shape[1])
    d_weights = torch.bmm(d_rows.unsqueeze(1), rows.unsqueeze(2)).flatten()[places]
    return d_rows.mul_(weights.flatten()[order, None].to(dy.dtype)), d_weights.to(weights.dtype)


def grouped_linear(
    rows: Tensor,
    matrices: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """F.linear for each expert. The matrices are [experts, out, in], unless `transposed`."""
    matrices = matrices if transposed else matrices.mT
    if rows.is_cuda and _suits_one_kernel(rows, matrices) and bias is None:
        ends = torch.empty(counts.shape, dtype=torch.int32, pin_memory=True).copy_(counts.cumsum(0))
        offsets = ends.to(rows.device, non_blocking=True)
        return F.grouped_mm(rows.contiguous(), matrices, offs=offsets)
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, own in _groups(counts, len(rows)):
        if bias is None:
            torch.mm(rows[own], matrices[expert], out=out[own])
        else:
            torch.addmm(bias[expert], rows[own], matrices[expert], out=out[own])
    return out


def _suits_one_kernel(rows: Tensor, matrices: Tensor) -> bool:
    """For other dtypes and GPUs torch has only a loop, which would wait for the offsets."""
    steps = *matrices.shape[1:], matrices.storage_offset(), rows.storage_offset()
    return (
        rows.dtype == torch.bfloat16
        and gpus.describe(rows.device).generation in (9, 10)
        and not any(step % 8 for step in steps)
        and len(matrices) < 1024
        and len(rows) > 0
    )


def add_outer(dw: Gradients, key: str, a: Tensor, b: Tensor, counts: Tensor) -> None:
    """dw[key][expert] += a.T @ b, over that expert's rows.

    A loop on every device: torch's grouped kernel cannot add to an fp32 gradient.
    """
    grad, is_first = dw.claim(key)
    for expert, own in _groups(counts, len(a)):
        if own.stop > own.start:
            kernels.add_outer(grad[expert], a[own], b[own], beta=0 if is_first else 1)
        elif is_first:
            grad[expert].zero_()


def grouped_outer(a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    return torch.stack([a[own].T @ b[own] for _, own in _groups(counts, len(a))])


def grouped_sum(rows: Tensor, counts: Tensor) -> Tensor:
    dtype = torch.promote_types(rows.dtype, torch.float32)
    return torch.stack([rows[own].sum(0, dtype=dtype) for _, own in _groups(counts, len(rows))])


def has_values(tensor: Tensor) -> bool:
    """The tensors of a dry run have none."""
    return tensor.untyped_storage().device.type != "meta"


def _groups(counts: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert, with its rows. A dry run deals them out evenly."""
    if has_values(counts):
        edges = [0, *accumulate(counts.tolist())]
    else:
        edges = [rows * expert // len(counts) for expert in range(len(counts) + 1)]
    return enumerate(slice(*pair) for pair in pairwise(edges))


def _inverse(permutation: Tensor) -> Tensor:
    indices = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(indices).scatter_(0, permutation, indices)
