"""The operators that the IR adds to ATen's, and what is true of any operator."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwright.ir import aten, context, dispatch, experts
from shardwright.ir.autocast import widened
from shardwright.ir.graph import Op, Value
from shardwright.ir.types import COPY, PARTIAL, REPLICATE, Placement, Shard, TensorType

LEAVES = frozenset({"batch", "weight", "constant", "scalar"})
"""Each takes a name and gives what the call is bound to: a field of the micro-batch, a parameter
or buffer, an output of the graph's constants, or a number that differs between layers."""

DOCUMENT_FIELDS = frozenset({"documents", "positions"})
"""Of a micro-batch with masked documents: which one each token is in, and its place there."""

TOKEN_FIELDS = frozenset({"ids", "targets", *DOCUMENT_FIELDS})
"""The fields that a micro-batch has as attributes. It gives any other as `batch[name]`."""

PADDING_FIELDS = frozenset({"attention_mask", "decoder_attention_mask"})
"""Of a micro-batch with padded samples: which positions hold a token."""

CONVERSIONS: dict[tuple[object, object], str] = {
    (REPLICATE, COPY): "copy_to",
    (PARTIAL, REPLICATE): "all_reduce",
    (Shard, COPY): "all_gather",
    (Shard, REPLICATE): "all_gather",
    (PARTIAL, Shard): "reduce_scatter",
    (REPLICATE, Shard): "take_shard",
}
"""`kind(value, axis)` moves a value between two placements. Its backward is the row for the two
gradient placements, so no collective has a formula of its own."""

COLLECTIVES = frozenset({"all_reduce", "all_gather", "reduce_scatter", *dispatch.ALL_TO_ALLS})
"""With `async_op=True` one is only started. Its result is then a buffer for `wait` alone."""

COMMUNICATING = COLLECTIVES | context.COMMUNICATING | dispatch.COMMUNICATING
"""All ranks of a group must reach each of these in the same order."""

OVERWRITES = {"cross_entropy_backward": 1, "shard_cross_entropy_backward": 1}
"""Each writes its result over the argument at this place."""

ACCUMULATES = frozenset({"accumulate", "accumulate_outer", "accumulate_rows", "accumulate_grouped"})
"""Each adds to the gradient of the weight that its first argument names, and has no result."""

PROBES = frozenset({"add_squares", "check_value", "check_gradient"})
"""Each reads a tensor for the user, and has no result; see `passes.debug`."""

FREE = frozenset({"copy_to", "retag", "detach", "watch"})
"""Operators that change only what the compiler knows of a tensor."""

CHUNK_TOTALS = frozenset({"join_chunks", "sum_chunks"})
"""Each makes a whole tensor of the results of a loop's turns; see `ir.chunks`."""

DECLARED = LEAVES | frozenset(CONVERSIONS.values()) | {"function"}
"""Operators whose result types are stated rather than inferred from their operands."""

SCALAR_TYPE = TensorType((), torch.float64)
IGNORED_TARGET = -100


def conversion(before: Placement, after: Placement) -> str | None:
    def key(placement: Placement) -> object:
        return Shard if isinstance(placement, Shard) else placement

    return CONVERSIONS.get((key(before), key(after)))


Types = tuple[TensorType, ...]


def _like(*values: Value | None) -> Types:
    return tuple(TensorType(value.shape, value.dtype) for value in values if value is not None)


def _same(x: Value, *_: Any, **__: Any) -> Types:
    return _like(x)


def _float32(*shape: int) -> TensorType:
    return TensorType(shape, torch.float32)


def _literal(data: Any, *, dtype: torch.dtype, device: object) -> Types:
    return (aten.type_of(torch.tensor(data, dtype=dtype)),)


def _linear(
    x: Value, weight: Value, bias: Value | None, *, transposed: bool = False, onednn: bool = False
) -> Types:
    if weight.ndim != 2:  # as traced; canonicalize makes it a matmul
        return aten.infer("linear", (x, weight, bias), {})
    outputs, inputs = reversed(weight.shape) if transposed else weight.shape
    if x.shape[-1] != inputs or x.dtype != weight.dtype:
        raise ValueError(f"an input of {x.type} does not fit a weight of {weight.type}")
    return (TensorType((*x.shape[:-1], outputs), x.dtype),)


def _attention(q: Value, k: Value, v: Value, mask: Value | None, **_: Any) -> Types:
    if q.shape[1] % k.shape[1] or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit")
    return *_like(q), _float32(*q.shape[:-1])


def _shard_loss_backward(d_stats: Value, log_probs: Value, targets: Value, axis: str) -> Types:
    if d_stats.shape != (1, 2, *targets.shape):
        raise ValueError(f"{d_stats.shape} is not the shape of one rank's statistics")
    return _like(log_probs)


def _resized(x: Value, dim: int, size: int) -> Types:
    return (TensorType((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype),)


SIGNATURES: dict[str, Callable[..., Types]] = {
    **context.SIGNATURES,
    **dispatch.SIGNATURES,
    **experts.SIGNATURES,
    "tensor": _literal,
    "to": lambda x, dtype: (TensorType(x.shape, dtype),),
    "bitcast": lambda x, dtype: aten.infer("view", (x, dtype), {}),
    # The same tensor under another placement, where a gradient passes through unchanged.
    "retag": _same,
    # (a started collective's buffer, what it has borrowed): the collective's result.
    "wait": _same,
    # (x, fill, axis=): overwrite the padding of a shard, and zero its gradient.
    "mask_padding": _same,
    # The weight is [out, in], or [in, out] if transposed. For `onednn`, see `passes.matmul`.
    "linear": _linear,
    # a.T @ b over all leading dimensions: the gradient of a linear's weight.
    "outer_sum": lambda a, b: (TensorType((a.shape[-1], b.shape[-1]), a.dtype),),
    # With an axis, the table is one rank's rows and other ids give zeros.
    "lookup": lambda table, ids, padding_idx, axis=None: (
        TensorType((*ids.shape, table.shape[1]), table.dtype),
    ),
    "lookup_backward": lambda dy, ids, rows, padding_idx, axis=None: (
        TensorType((rows, dy.shape[-1]), widened(dy.dtype)),
    ),
    # x * rsqrt(mean(x^2) + eps) over the last dimension, and that factor.
    "rms_normalize": lambda x, eps: (*_like(x), TensorType((*x.shape[:-1], 1), widened(x.dtype))),
    "rms_normalize_backward": _same,
    "rotary": _same,
    "rotary_backward": _same,
    # The fuse pass makes these. `runtime/fused.py` says what they compute.
    "scaled_rms_norm": lambda x, weight, eps: (
        *_like(x),
        TensorType((*x.shape[:-1], 1), weight.dtype),
    ),
    "scaled_rms_norm_backward": lambda dy, x, weight, rstd: _like(x, weight),
    "gated": lambda x, activation, gate=0: _resized(x, x.ndim - 1, x.shape[-1] // 2),
    "gated_backward": lambda dy, x, activation, gate=0: _like(x),
    "rotary_heads": _same,
    "rotary_heads_backward": _same,
    # (q, k, v, additive mask, causal=, dropout=, scale=) on [batch, heads, seq, features].
    # The second result is the log-sum-exp, with whatever else the device's kernel keeps.
    **dict.fromkeys(["attention", "ring_attention"], _attention),
    **dict.fromkeys(
        ["attention_backward", "ring_attention_backward"],
        lambda dy, q, k, v, *_, **__: _like(q, k, v),
    ),
    # The summed loss and the log-probabilities.
    "cross_entropy": lambda logits, targets: (_float32(), _float32(*logits.shape)),
    # Each token's log-sum-exp, which the backward takes as well for a z-loss.
    "log_sums": lambda logits, log_probs: (_float32(*logits.shape[:-1]),),
    "cross_entropy_backward": lambda dloss, log_probs, targets, log_sums=None, z_loss=0.0: _like(
        log_probs
    ),
    # For one rank's part of the vocabulary: each token's log-sum-exp and target logit.
    "shard_cross_entropy": lambda logits, targets, axis: (
        _float32(1, 2, *targets.shape),
        _float32(*logits.shape),
    ),
    "shard_cross_entropy_backward": _shard_loss_backward,
    "merge_cross_entropy": lambda stats, targets: (_float32(),),
    "merge_cross_entropy_backward": lambda dloss, stats, targets, z_loss=0.0: _like(stats),
    # (x, dim, size) and (x, dim, whole length). A sum over many chunks is kept in fp32.
    "take_chunk": _resized,
    "join_chunks": _resized,
    "sum_chunks": lambda x: (TensorType(x.shape, widened(x.dtype)),),
    # Marks the output of its origin's module or, in a backward, that output's gradient.
    "watch": _same,
    "add_squares": lambda x, quantity: (),
    "check_value": lambda x, site, operator, masked=False: (),
    "check_gradient": lambda name, site, operator: (),
    "accumulate": lambda name, gradient: (),
    "accumulate_outer": lambda name, a, b: (),
    "accumulate_rows": lambda name, dy, ids, padding_idx, axis=None: (),
}


def is_aten(kind: str) -> bool:
    return kind not in SIGNATURES and kind not in DECLARED


def infer(kind: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Types:
    """The shapes and dtypes of an operator's results on one rank."""
    if kind in SIGNATURES:
        return SIGNATURES[kind](*args, **kwargs)
    return aten.infer(kind, args, kwargs)


def is_random(op: Op) -> bool:
    if op.kind == "attention":
        return bool(op.kwargs["dropout"])
    if op.regions:
        return any(is_random(inner) for region in op.regions for inner in region.ops)
    return is_aten(op.kind) and aten.is_random(op.kind)


def is_started(op: Op) -> bool:
    return op.kind in COLLECTIVES and bool(op.kwargs.get("async_op"))


def borrowed_by(start: Op) -> tuple[Value, ...]:
    """What a collective reads until its wait. An all-reduce has its operand in its own buffer."""
    return () if start.kind == "all_reduce" else start.operands


def has_effect(op: Op) -> bool:
    return op.kind in ACCUMULATES or op.kind in PROBES


def copies_chunk(op: Op) -> bool:
    """Whether a chunk is made contiguous, as a matmul must have it to run as one product."""
    x, dim, _ = op.args
    return bool(x.dtype.is_floating_point) and math.prod(x.shape[:dim]) > 1


_ALIASING = LEAVES | FREE | {"to", "bitcast", "mask_padding", "take_chunk", "function"}


def may_alias(op: Op) -> bool:
    """Whether a result may share memory with a tensor that exists already."""
    if is_aten(op.kind):
        # einsum hands back a view when it only permutes.
        return aten.may_alias(op.kind) or (op.kind == "einsum" and len(op.operands) == 1)
    return op.kind in _ALIASING
