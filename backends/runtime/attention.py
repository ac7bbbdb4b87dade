"""Attention on [batch, heads, sequence, features], with fewer key heads than query heads allowed.

`kernel` has the rule that chooses among five kernels. The forward also returns `stats`: what its
kernel's backward needs besides the output, the state of its dropout included.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gpus

aten = torch.ops.aten
Stats = tuple[Tensor, ...]
Kernel = Literal["cpu", "cudnn", "flash", "efficient", "plain"]


def kernel(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, dropout: float) -> Kernel:
    """The fastest that takes these arguments both ways. It never depends on a timing."""
    features, queries, keys = q.shape[-1], q.shape[2], k.shape[2]
    if not q.is_cuda:
        return "plain" if dropout else "cpu"
    if features % 8 or q.dtype == torch.float64 or dropout == 1:
        return "plain"
    gpu = gpus.describe(q.device)
    if mask is not None or q.dtype == torch.float32 or gpu.generation < gpus.AMPERE:
        return "efficient"
    if causal and queries != keys:  # flash would start the diagonal from the last query
        return "efficient"
    # cuDNN rounds a dropout rate to sixteenths.
    if gpu.prefers_cudnn and features in (64, 128) and min(queries, keys) > 1 and not dropout:
        return "cudnn"
    # Beyond these, flash's backward needs more shared memory than some GPUs have.
    return "flash" if features <= 192 or (features == 256 and not dropout) else "efficient"


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal: bool = False,
    dropout: float = 0.0,
) -> tuple[Tensor, Stats]:
    chosen = kernel(q, k, mask, causal, dropout)
    if chosen == "cpu":
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_dense_rows, (q, k, v)), 0.0, causal, attn_mask=mask, scale=scale
        )
        return out, (log_sum,)
    if chosen == "cudnn":
        out, log_sum, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *map(_unshared, (q, k, v)), None, True, 0.0, causal, scale=scale
        )
        return out, (log_sum, seed, offset)
    if chosen == "flash":
        out, log_sum, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(
            *map(_aligned, (q, k, v)), dropout, causal, scale=scale
        )
        return out, (log_sum, seed, offset)
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if chosen == "efficient":
        out, *stats = aten._scaled_dot_product_efficient_attention(
            *map(_aligned, (q, k, v)), _bias(mask, q, k), True, dropout, causal, scale=scale
        )
        return out, tuple(stats)

    scores = (q @ k.mT).mul_(scale)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu_(1)
        scores.masked_fill_(future, -torch.inf)
    weights = aten._safe_softmax(scores if mask is None else scores.add_(mask), -1)
    if not dropout:
        return weights @ v, (weights,)
    dropped, kept = torch.native_dropout(weights, dropout, True)
    return dropped @ v, (weights, kept)


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Stats,
    *,
    scale: float,
    causal: bool = False,
    dropout: float = 0.0,
) -> tuple[Tensor, ...]:
    chosen = kernel(q, k, mask, causal, dropout)
    if chosen == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_dense_rows, (dy, q, k, v)), out, *stats, 0.0, causal, attn_mask=mask, scale=scale
        )
    lengths = None, None, q.shape[2], k.shape[2]  # no offsets, since all samples are as long
    if chosen == "cudnn":
        tensors = _laid_out_as(dy, out), *map(_unshared, (q, k, v)), out, *stats
        return aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, None, *lengths, 0.0, causal, scale=scale
        )
    if chosen == "flash":
        tensors = *map(_aligned, (dy, q, k, v)), out, stats[0]
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, dropout, causal, *stats[1:], scale=scale
        )
    key_heads = k.shape[1]
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if chosen == "efficient":
        inputs = *map(_aligned, (dy, q, k, v)), _bias(mask, q, k)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *inputs, out, *stats, dropout, [True, True, True, False], causal, scale=scale
        )
    else:
        dropped, d_weights = stats[0], dy @ v.mT
        if dropout:
            kept, factor = stats[1], 1 / (1 - dropout) if dropout < 1 else 0.0
            dropped, d_weights = (dropped * kept).mul_(factor), d_weights.mul_(kept).mul_(factor)
        d_scores = aten._softmax_backward_data(d_weights, stats[0], -1, q.dtype).mul_(scale)
        dq, dk, dv = d_scores @ k, d_scores.mT @ q, dropped.mT @ dy
    return dq, _sum_heads(dk, key_heads), _sum_heads(dv, key_heads)


def log_sums_in(stats: Stats, out: Tensor) -> Tensor:
    """Each query's log-sum-exp, as [batch, heads, queries], from any kernel but the plain one."""
    return stats[0].flatten(2)[..., : out.shape[2]]


def stats_of(log_sums: Tensor, q: Tensor, k: Tensor, causal: bool) -> Stats:
    """The way back, for a call with no mask and no dropout, whose generator's state is not read."""
    chosen, log_sums = kernel(q, k, None, causal, 0.0), log_sums.contiguous()
    if chosen == "cpu":
        return (log_sums,)
    if chosen == "flash":
        return log_sums, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    unread = q.new_empty((), dtype=torch.int64)
    if chosen == "cudnn":
        return log_sums.unsqueeze(-1), unread, unread
    return F.pad(log_sums, (0, -q.shape[2] % 32), value=torch.inf), unread, unread


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _aligned(x: Tensor) -> Tensor:
    """The CUDA kernels load rows in 16-byte pieces."""
    starts = *x.stride()[:-1], x.storage_offset()
    fits = x.stride(-1) == 1 and all(start % 8 == 0 for start in starts)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _unshared(x: Tensor) -> Tensor:
    """cuDNN takes no broadcast dimension."""
    return _aligned(x.contiguous() if 0 in x.stride() else x)


def _laid_out_as(dy: Tensor, out: Tensor) -> Tensor:
    """cuDNN reads the gradient with the output's strides."""
    fits = dy.stride() == out.stride() and dy.storage_offset() % 8 == 0
    return dy if fits else torch.empty_like(out).copy_(dy)


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The efficient kernel wants a mask of the scores' shape, with rows at multiples of 16."""
    if mask is None:
        return None
    keys = k.shape[2]
    padded = F.pad(mask.expand(*mask.shape[:-1], keys).contiguous(), (0, -keys % 16))
    return padded[..., :keys].expand(*q.shape[:-1], keys)


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    groups = q.shape[1] // x.shape[1]
    return x if groups == 1 else x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2)


def _sum_heads(dx: Tensor, heads: int) -> Tensor:
    return dx if dx.shape[1] == heads else dx.unflatten(1, (heads, -1)).sum(2)
