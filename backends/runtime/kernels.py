"""Operators that blocks.py calls, each with its backward."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_outer(grad: Tensor, a: Tensor, b: Tensor) -> None:
    """grad += a.T @ b, summed over all leading dimensions: a linear's weight gradient."""
    grad.addmm_(a.reshape(-1, a.shape[-1]).T, b.reshape(-1, b.shape[-1]))


def outer_sum(a: Tensor, b: Tensor) -> Tensor:
    return a.reshape(-1, a.shape[-1]).T @ b.reshape(-1, b.shape[-1])


def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    dims: int = 1,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the weight and the bias, for a norm over the last `dims` dimensions."""
    shape = x.shape[-dims:]
    wanted = True, weight is not None, bias is not None
    return torch.ops.aten.native_layer_norm_backward(dy, x, shape, mean, rstd, weight, bias, wanted)


def rms_normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return x * rstd, rstd


def rms_normalize_backward(dy: Tensor, y: Tensor, rstd: Tensor) -> Tensor:
    along_y = (dy * y).mean(-1, keepdim=True)
    return torch.addcmul(dy, y, along_y, value=-1).mul_(rstd)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x * cos + rotate_half(x) * sin."""
    y = x * cos
    (x1, x2), (y1, y2), (sin1, sin2) = (t.chunk(2, -1) for t in (x, y, sin))
    y1.addcmul_(x2, sin1, value=-1)
    y2.addcmul_(x1, sin2)
    return y


def rotary_backward(dy: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    dx = dy * cos
    (dy1, dy2), (dx1, dx2), (sin1, sin2) = (t.chunk(2, -1) for t in (dy, dx, sin))
    dx1.addcmul_(dy2, sin2)
    dx2.addcmul_(dy1, sin1, value=-1)
    return dx


def local_rows(ids: Tensor, rows: int, part: int) -> tuple[Tensor, Tensor]:
    """Ids as indices into part `part` of a table, and which of them fall outside it."""
    local = ids - part * rows
    outside = (local < 0) | (local >= rows)
    return local.masked_fill_(outside, 0), outside


def lookup_part(table: Tensor, ids: Tensor, part: int) -> Tensor:
    """An embedding from one rank's rows of the table. Other ids give zeros."""
    local, outside = local_rows(ids, len(table), part)
    return F.embedding(local, table).masked_fill_(outside.unsqueeze(-1), 0)


def add_rows(
    grad: Tensor, dy: Tensor, ids: Tensor, padding_idx: int | None = None, part: int = 0
) -> Tensor:
    """Add an embedding's gradient to `grad`, which is that of part `part` of its table."""
    local, skipped = local_rows(ids, len(grad), part)
    if padding_idx is not None:
        skipped |= ids == padding_idx
    dy = dy.masked_fill(skipped.unsqueeze(-1), 0)
    if grad.is_cuda:  # index_add_ sums in no fixed order there, and replicas would drift apart
        return grad.add_(torch.ops.aten.embedding_dense_backward(dy, local, len(grad), -1, False))
    return grad.index_add_(0, local.flatten(), dy.reshape(-1, dy.shape[-1]))


def lookup_backward(
    dy: Tensor, ids: Tensor, rows: int, padding_idx: int | None = None, part: int = 0
) -> Tensor:
    return add_rows(dy.new_zeros(rows, dy.shape[-1]), dy, ids, padding_idx, part)
