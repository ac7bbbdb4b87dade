"""Further runs of the plain model, which show how far rounding can move each of its values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.compiler.check.measure import Trial, Values
from shardwright.compiler.check.plain import Batch, Plain
from shardwright.compiler.check.rounding import Rounding, RunnersUp
from shardwright.ir.torch_internals import TorchDispatchMode

NUDGE = 1e-5
"""Well above the rounding that builds up in a forward pass, and well below any tolerance."""
FP64_MARGIN = 10
"""The program's rounding is another draw than the plain model's, from other kernels."""
NUDGE_MARGIN = 2
HALF_MARGIN, HALF_DRAWS = 3, 16
"""A single number's 16-bit error can be small by chance in one draw, but hardly in all of these."""


def rounding_trials(
    plain: Plain, batch: Batch, dtype: torch.dtype, loss_scale: float
) -> list[Trial]:
    """For a program that computes in `dtype`.

    A run in fp64 gives fp32's error. That says nothing of a value which lies so near a kink,
    such as ReLU's, that rounding decides its side; one of two runs with the weights nudged in
    opposite directions crosses that kink too.
    """
    if dtype != torch.float32:
        run = partial(_run_rounded, plain, batch, dtype, loss_scale)
        draws = (Trial(partial(run, n), HALF_MARGIN, finds_zeros=True) for n in range(HALF_DRAWS))
        return [*draws, Trial(partial(plain.run, batch, RunnersUp(dtype)), NUDGE_MARGIN)]
    return [
        Trial(partial(_run_in_fp64, plain, batch), FP64_MARGIN, finds_zeros=True),
        *(Trial(partial(_run_nudged, plain, batch, sign), NUDGE_MARGIN) for sign in (1, -1)),
    ]


def _run_rounded(
    plain: Plain, batch: Batch, dtype: torch.dtype, loss_scale: float, draw: int
) -> Values:
    """Each draw moves the weights as far as rounding does, so all that follows rounds anew."""
    generator = torch.Generator().manual_seed(draw)
    floating = {name: p for name, p in plain.parameters.items() if p.is_floating_point()}

    def move(weight: Tensor) -> Tensor:
        noise = torch.rand(weight.shape, generator=generator) - 0.5
        return weight * (1 + torch.finfo(dtype).eps * noise)

    with _changed(floating, move):
        return plain.run(
            batch, Rounding(dtype, loss_scale, floating.values(), scalars=draw % 2 == 0)
        )


def _run_in_fp64(plain: Plain, batch: Batch) -> Values:
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with _changed(plain.tensors, _widen), _InFp64():
            return plain.run(batch)
    except (RuntimeError, TypeError, AssertionError):
        return {}  # A user's kernel may take fp32 alone. The nudged runs remain.
    finally:
        torch.set_default_dtype(default)


def _run_nudged(plain: Plain, batch: Batch, sign: int) -> Values:
    """With every weight moved a little, one way or the other."""
    generator = torch.Generator().manual_seed(0)

    def nudge(weight: Tensor) -> Tensor:
        noise = torch.randn(weight.shape, generator=generator)
        return weight * (1 + sign * NUDGE * noise) if weight.is_floating_point() else weight

    with _changed(plain.parameters, nudge):
        return plain.run(batch)


@contextmanager
def _changed(tensors: Mapping[str, Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    kept = {tensor: tensor.data for tensor in tensors.values()}
    try:
        for tensor, data in kept.items():
            tensor.data = change(data)
        yield
    finally:
        for tensor, data in kept.items():
            tensor.grad, tensor.data = None, data


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if isinstance(value, list | tuple):
        return [_widen(item) for item in value]
    return torch.float64 if value is torch.float32 else value


class _InFp64(TorchDispatchMode):
    """Models cast to fp32 for their norms and softmax, meaning the highest precision."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _widen(value) for name, value in (kwargs or {}).items()}
        kept = 1 if func.is_view or func._schema.is_mutable else 0
        return func(*args[:kept], *_widen(args[kept:]), **kwargs)
