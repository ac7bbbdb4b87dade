"""The functions that `forward` may call. A new function is a row of `FUNCTIONS`.

They raise `UserError` without a place; the call in the .sw file supplies it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.compiler.dsl.values import (
    Flag,
    Integer,
    OptionalNumber,
    OptionalSize,
    OptionalTensor,
    Positive,
    Probability,
    Size,
)
from shardwright.ir.diagnostics import UserError


@dataclass(frozen=True)
class Function:
    run: Callable[..., Any]
    count: Callable[[Mapping[str, Any]], int | None] = lambda arguments: None
    """From the arguments, how many tensors a function that returns a group of them returns."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Size,
    kv_heads: OptionalSize = None,
    causal: Flag = False,
    dropout: Probability = 0,
    scale: OptionalNumber = None,
    alibi: Flag = False,
    mask: OptionalTensor = None,
    *,
    training: bool,
) -> Tensor:
    kv_heads = kv_heads or heads
    if heads % kv_heads:
        raise UserError(
            f"{heads} heads do not divide into {kv_heads} groups",
            help=f"kv_heads may be {_divisors(heads)}",
        )
    q, k, v = (
        _split_heads(x, count).transpose(1, 2)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    if q.shape[-1] != k.shape[-1]:
        raise UserError(
            f"the heads of q have {q.shape[-1]} features, but those of k have {k.shape[-1]}",
            help=f"with kv_heads={kv_heads}, give k {kv_heads * q.shape[-1]} features",
        )
    bias = _alibi(q, k, causal) if alibi else None
    if mask is not None:
        bias = _without_padding(bias, mask, q, k, causal)
    mixed = F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=bias,
        dropout_p=float(dropout) if training else 0.0,
        is_causal=causal and bias is None,  # PyTorch takes one or the other
        scale=scale,
        enable_gqa=kv_heads != heads,
    )
    return mixed.transpose(1, 2).flatten(2)


def _without_padding(
    bias: Tensor | None, mask: Tensor, q: Tensor, k: Tensor, causal: bool
) -> Tensor:
    if mask.shape != (wanted := (k.shape[0], k.shape[2])):
        raise UserError(f"the mask has shape {list(mask.shape)}, but the keys need {list(wanted)}")
    allowed = (mask != 0)[:, None, None, :]
    if bias is not None:
        return torch.where(allowed, bias, -torch.inf)
    if causal:
        return (
            allowed & torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        )
    return allowed


def _alibi(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    """Each head's penalty on distance. Counting from the query keeps near keys exact in 16 bits."""
    heads = q.shape[1]
    regular = 1 << (heads.bit_length() - 1)

    def count(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.float32, device=q.device)

    # Heads beyond a power of two take the slopes halfway between the others'.
    steps = count(1, regular + 1)
    if heads > regular:
        steps = torch.cat((steps, count(heads - regular) + 0.5))
    slopes = torch.exp2(steps * (-8 / regular))
    ahead = count(k.shape[2]) - count(q.shape[2])[:, None]
    nearness = ahead.masked_fill(ahead > 0, -torch.inf) if causal else -ahead.abs()
    return (slopes[None, :, None, None] * nearness).to(q.dtype)


def rotary(x: Tensor, heads: Size, theta: Positive = 10000) -> Tensor:
    x = _split_heads(x, heads)
    length, size = x.shape[1], x.shape[-1]
    if size % 2:
        raise UserError(f"rotary turns features in pairs, but each head has {size}")
    exponents = torch.arange(0, size, 2, dtype=torch.float32, device=x.device) / size
    places = torch.arange(length, dtype=torch.float32, device=x.device)
    angles = places[:, None, None] * (theta**exponents).reciprocal()
    angles = torch.cat((angles, angles), dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    # Spelled as transformers spells it: the compiler recognises this form.
    x1, x2 = x[..., : size // 2], x[..., size // 2 :]
    return (x * cos + torch.cat((-x2, x1), dim=-1) * sin).flatten(2)


def positions(ids: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device).unsqueeze(0)


def chunk(x: Tensor, parts: Size, heads: OptionalSize = None) -> tuple[Tensor, ...]:
    if heads:
        return tuple(piece.flatten(2) for piece in chunk(_split_heads(x, heads), parts))
    if x.shape[-1] % parts:
        raise UserError(f"{x.shape[-1]} features do not divide into {parts} equal parts")
    return x.chunk(parts, dim=-1)


def split(x: Tensor, *sizes: Size) -> tuple[Tensor, ...]:
    if sum(sizes) != x.shape[-1]:
        raise UserError(f"the sizes add up to {sum(sizes)}, but there are {x.shape[-1]} features")
    return x.split(list(sizes), dim=-1)


def concat(*tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim=-1)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def gelu(x: Tensor, approximate: Flag = False) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def softmax(x: Tensor, dim: Integer = -1) -> Tensor:
    return F.softmax(x, dim)


def dropout(x: Tensor, p: Probability, *, training: bool) -> Tensor:
    return F.dropout(x, p, training) if p else x


def _elementwise(function: Callable[[Tensor], Tensor]) -> Function:
    def run(x: Tensor) -> Tensor:
        return function(x)

    return Function(run)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    if x.dim() != 3:
        raise UserError(f"heads are taken from [batch, seq, features], not from {list(x.shape)}")
    batch, length, features = x.shape
    if features % heads:
        raise UserError(
            f"{features} features do not divide into {heads} heads",
            help=f"the number of heads may be {_divisors(features)}",
        )
    return x.view(batch, length, heads, features // heads)


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)


FUNCTIONS = {
    "attention": Function(attention),
    "rotary": Function(rotary),
    "positions": Function(positions),
    "chunk": Function(chunk, count=lambda arguments: arguments["parts"]),
    "split": Function(split, count=lambda arguments: len(arguments["sizes"])),
    "concat": Function(concat),
    "linear": Function(linear),
    "gelu": Function(gelu),
    "silu": _elementwise(F.silu),
    "relu": _elementwise(F.relu),
    "tanh": _elementwise(torch.tanh),
    "sigmoid": _elementwise(torch.sigmoid),
    "softmax": Function(softmax),
    "dropout": Function(dropout),
}
