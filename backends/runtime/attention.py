"""Attention on [batch, heads, sequence, features], with fewer key heads than query heads allowed.

| device | when                                | kernel             |
|--------|-------------------------------------|--------------------|
| CPU    | no dropout                          | flash              |
| CUDA   | features are a multiple of 8        | memory-efficient   |
| either | otherwise                           | plain matmuls      |

The forward also returns `stats`: what its kernel's backward needs besides the output.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Stats = tuple[Tensor, ...]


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
    if _takes_flash(q, dropout):
        out, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_dense_rows, (q, k, v)), 0.0, causal, attn_mask=mask, scale=scale
        )
        return out, (log_sum,)
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if _takes_efficient(q):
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
    if _takes_flash(q, dropout):
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_dense_rows, (dy, q, k, v)), out, *stats, 0.0, causal, attn_mask=mask, scale=scale
        )
    key_heads = k.shape[1]
    k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    if _takes_efficient(q):
        tensors = *map(_aligned, (dy, q, k, v)), _bias(mask, q, k), out, *stats
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, dropout, [True, True, True, False], causal, scale=scale
        )
    else:
        dropped, d_weights = stats[0], dy @ v.mT
        if dropout:
            kept, factor = stats[1], 1 / (1 - dropout) if dropout < 1 else 0.0
            dropped, d_weights = (dropped * kept).mul_(factor), d_weights.mul_(kept).mul_(factor)
        d_scores = aten._softmax_backward_data(d_weights, stats[0], -1, q.dtype).mul_(scale)
        dq, dk, dv = d_scores @ k, d_scores.mT @ q, dropped.mT @ dy
    return dq, _sum_heads(dk, key_heads), _sum_heads(dv, key_heads)


def _takes_flash(q: Tensor, dropout: float) -> bool:
    return q.device.type == "cpu" and not dropout


def _takes_efficient(q: Tensor) -> bool:
    return q.is_cuda and q.shape[-1] % 8 == 0 and q.dtype != torch.float64


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _aligned(x: Tensor) -> Tensor:
    """The CUDA kernel loads rows in 16-byte pieces."""
    starts = *x.stride()[:-1], x.storage_offset()
    fits = x.stride(-1) == 1 and all(start % 8 == 0 for start in starts)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _bias(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The CUDA kernel wants a mask of the scores' shape, whose rows start at multiples of 16."""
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
