"""The plain model's own 16-bit error: it runs in fp32, and each result is rounded as it is made.

Real 16-bit kernels would be a worse yardstick. Many models fail with them, and some of the CPU's
sum in 16 bits, which would excuse errors far beyond rounding.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

TIE = 2
"""In rounding errors of the best score: how near two scores are if their order is in doubt."""


class Rounding(TorchFunctionMode):
    """Rounds what depends on a parameter, and its gradient. Tables of positions stay exact.

    A rounded loss is the same number in most draws, which hides how far they move it. So without
    `scalars`, a result of one element is left alone.
    """

    def __init__(
        self, dtype: torch.dtype, loss_scale: float, parameters: Iterable[Tensor], scalars: bool
    ) -> None:
        super().__init__()
        self._fewest = 1 if scalars else 2
        self._dtype, self._loss_scale = dtype, loss_scale
        self._inexact = WeakSet(parameter.untyped_storage() for parameter in parameters)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        if self._inexact.isdisjoint(given):
            return result
        is_fp32 = isinstance(result, Tensor) and result.dtype == torch.float32
        is_new = is_fp32 and result.untyped_storage() not in given  # A view must stay one.
        if is_new and result.numel() >= self._fewest:
            result = _Round.apply(result, self._dtype, self._loss_scale)
        written = args[0] if result is None else result  # `x[index] = y` returns nothing.
        self._inexact.update(tensor.untyped_storage() for tensor in tensors_in(written))
        return result


class RunnersUp(TorchFunctionMode):
    """Where rounding could decide the last choice of a `topk`, it goes the other way.

    A token that meets another expert gets another result altogether, and random draws turn only
    the closest of such choices.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._tie = TIE * torch.finfo(dtype).eps

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_choice = func in (torch.topk, Tensor.topk)
        return (self._topk if is_choice else func)(*args, **(kwargs or {}))

    def _topk(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        if not (input.is_floating_point() and 0 < k < input.shape[dim]):
            return input.topk(k, dim, largest, sorted)
        scores, places = input.detach().movedim(dim, -1).topk(k + 1, largest=largest)
        size = scores[..., :k].abs().amax(-1)
        is_tie = (scores[..., k - 1] - scores[..., k]).abs() <= self._tie * size
        places[..., k - 1] = torch.where(is_tie, places[..., k], places[..., k - 1])
        chosen = places[..., :k].movedim(-1, dim).contiguous()
        return torch.return_types.topk((input.gather(dim, chosen), chosen))


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, loss_scale: float) -> Tensor:
        ctx.dtype, ctx.loss_scale = dtype, loss_scale
        return _rounded(x, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rounded(gradient * ctx.loss_scale, ctx.dtype) / ctx.loss_scale, None, None


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What would overflow is left alone: a correct program has it in fp32."""
    rounded = x.to(dtype)
    return torch.where(rounded.isfinite(), rounded, x)
