"""`scaled_dot_product_attention` as one fused operator, or spelled out where none can serve."""

import math
from collections.abc import Container

import torch

from shardwright.ir.builder import Builder
from shardwright.ir.graph import DEVICE, Op, Value
from shardwright.passes.canonicalize.spellings import reshape, scaled
from shardwright.passes.dataflow import depends_on


def canonical_attention(b: Builder, op: Op, fuse: bool, trainable: Container[str]) -> Value | None:
    if op.kind != "scaled_dot_product_attention":
        return None
    q, k, v, mask, dropout, causal = op.args
    scale = op.kwargs.get("scale", 1 / math.sqrt(q.shape[-1]))
    spare = k.shape[-1] - v.shape[-1]
    fits = q.ndim == 4 and k.shape[:-1] == v.shape[:-1] and q.shape[0] == k.shape[0] and spare >= 0
    # Fused kernels give no gradient for the mask.
    fits = fits and (mask is None or not depends_on(mask, b.producers, trainable))
    if mask is not None:
        mask = _additive(b, mask, q.dtype) if mask.dtype == torch.bool else _narrowed(b, mask)
    if not (fuse and fits and q.shape[1] % k.shape[1] == 0):

        def for_each_query(x: Value) -> Value:
            return _repeat_heads(b, x, q.shape[-3]) if op.kwargs.get("enable_gqa") else x

        # The values are repeated last, so that their copy does not stand beside the scores.
        weights = _attention_weights(b, q, for_each_query(k), mask, causal, dropout, scale)
        return b("matmul", weights, for_each_query(v))
    if mask is not None:
        mask = reshape(b, mask, (*[1] * (4 - mask.ndim), *mask.shape))
    # The kernels take one head size. Latent attention has narrower values than keys.
    values = b("constant_pad_nd", v, (0, spare), 0) if spare else v
    mixed = b("attention", q, k, values, mask, causal=causal, dropout=dropout, scale=scale)
    return b("slice", mixed, 3, 0, v.shape[-1], 1) if spare else mixed


def _additive(b: Builder, allowed: Value, dtype: torch.dtype) -> Value:
    zeros = b("zeros", allowed.shape, dtype=dtype, device=DEVICE)
    mask = b("masked_fill", zeros, b("logical_not", allowed), -math.inf)
    mask.name = "attention_bias"
    return mask


def _narrowed(b: Builder, mask: Value) -> Value:
    """A mask laid over a bias of zeros, as in T5's cross-attention, need not have its shape."""
    choice = b.made_by(mask, "where")
    if choice is None or len(choice.args) != 3 or not b.made_by(choice.args[1], "zeros"):
        return mask
    allowed, zeros, hidden = choice.args
    if isinstance(hidden, Value) or allowed.shape[-1:] != mask.shape[-1:]:
        return mask
    return b("where", allowed, b("zeros", allowed.shape, dtype=zeros.dtype, device=DEVICE), hidden)


def _repeat_heads(b: Builder, x: Value, heads: int) -> Value:
    groups = heads // x.shape[-3]
    return x if groups == 1 else b("repeat_interleave", x, groups, x.ndim - 3)


def _attention_weights(
    b: Builder,
    q: Value,
    k: Value,
    mask: Value | None,
    causal: bool,
    dropout: float,
    scale: float,
) -> Value:
    scores = scaled(b, b("matmul", q, b("transpose", k, k.ndim - 2, k.ndim - 1)), scale)
    if causal:
        ones = b("ones", scores.shape[-2:], dtype=torch.bool, device=DEVICE)
        scores = b("add", scores, _additive(b, b("tril", ones, 0), q.dtype))
    if mask is not None:
        scores = b("add", scores, mask)
    scores.name = "scores"
    # A mask may hide a whole row, which must give zeros and not NaN.
    weights = b("softmax" if mask is None else "_safe_softmax", scores, scores.ndim - 1, None)
    weights.name = "attention_weights"
    return b("native_dropout", weights, dropout, True) if dropout else weights
