"""The casts that let a model written for fp32 run with 16-bit parameters, as under autocast."""

import math
from typing import Any

import torch

from shardwright.compiler.trace.builder import aten
from shardwright.compiler.trace.private import Overload
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.shapes import map_tensors, tensors_in
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir import autocast
from shardwright.ir.aten import kind_of

_TAKE_ANY_DTYPES = {
    "to", "type_as", "copy_", "fill_", "fill", "index_fill", "masked_fill", "expand_as", "view_as",
    "reshape_as", "broadcast_tensors", "result_type", "is_same_size",
}  # fmt: skip
_FILLS = {
    "full", "full_like", "new_full", "scalar_tensor", "fill_", "fill", "masked_fill", "index_fill",
    "where", "scatter", "pad", "constant_pad_nd", "threshold", "hardtanh",
    "clamp", "clamp_min", "clamp_max", "clip",
}  # fmt: skip

_OF_ONE_DTYPE = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d"}
"""Their kernels refuse factors of two dtypes, which a run on meta tensors lets pass."""


def reconcile(recorder: Recorder, overload: Overload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a call, in dtypes that the operator accepts on every device."""
    kind = kind_of(overload)
    if recorder.dtype not in autocast.HALF or "." in kind:  # A user's operator has its own rules.
        return args, kwargs
    dtypes = {x.dtype for x in tensors_in((args, kwargs)) if x.is_floating_point()}
    if kind in _FILLS:
        args = _within_range(args, {kwargs["dtype"]} if kwargs.get("dtype") else dtypes)
    target = _common_dtype(recorder, kind, dtypes)
    if target is None:
        return args, kwargs

    def cast(x: Traced) -> Traced:
        is_castable = x.dtype in autocast.HALF or x.dtype == torch.float32
        return recorder.call(aten.to.dtype, x, target) if is_castable else x

    return map_tensors((args, kwargs), cast)


def refuse_unlike_factors(recorder: Recorder, overload: Overload, args: Any) -> None:
    if (kind := kind_of(overload)) in _OF_ONE_DTYPE and args[0].dtype != args[1].dtype:
        recorder.builder.refuse(
            f"`{kind}` is given both {args[0].dtype} and {args[1].dtype}",
            help="cast its input with `.float()`, in the model or the dataset",
        )


def _common_dtype(recorder: Recorder, kind: str, dtypes: set[torch.dtype]) -> torch.dtype | None:
    if dtypes.isdisjoint(autocast.HALF):
        return None
    if kind in autocast.PRODUCTS:
        if recorder.autocast_off:  # That is how a model asks for fp32.
            return torch.float32
        return recorder.dtype if len(dtypes) > 1 else None
    if autocast.needs_fp32(kind):
        return torch.float32
    is_accepted = len(dtypes) == 1 or autocast.promotes(kind) or kind in _TAKE_ANY_DTYPES
    return None if is_accepted else torch.float32


def _within_range(args: tuple[Any, ...], dtypes: set[torch.dtype]) -> tuple[Any, ...]:
    """A mask's -1e9 becomes the lowest number that its tensor can hold, and stays finite."""
    if len(dtypes) != 1 or not dtypes <= autocast.HALF:
        return args
    limit = torch.finfo(*dtypes).max

    def is_beyond(arg: Any) -> bool:
        return isinstance(arg, int | float) and limit < abs(arg) < math.inf

    return tuple(math.copysign(limit, arg) if is_beyond(arg) else arg for arg in args)
