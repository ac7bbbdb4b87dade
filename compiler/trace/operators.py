"""Routes each operator: most are recorded as they come, and a table holds the exceptions."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright.compiler.trace import constants, inplace, memory, mixed
from shardwright.compiler.trace.builder import aten
from shardwright.compiler.trace.private import Overload
from shardwright.compiler.trace.recorder import Recorder, require_known_shape
from shardwright.compiler.trace.shapes import map_tensors, named_arguments
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.aten import kind_of

_STRIDE_DEPENDENT = {
    "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter",
    "resize_", "resize_as_", "set_",
}  # fmt: skip
_GROUPED_MATMULS = {"_grouped_mm", "_scaled_grouped_mm"}


def handle(recorder: Recorder, overload: Overload, args: Any, kwargs: Any) -> Any:
    """Stand in for one call of an operator."""
    builder = recorder.builder
    builder.locate()
    if kind_of(overload) in _STRIDE_DEPENDENT:
        builder.refuse(
            f"`{kind_of(overload)}` depends on how a tensor lies in memory",
            note="the compiler chooses the layout of each tensor",
            help="use `reshape`, `unfold`, `expand` or indexing",
        )
    if kind_of(overload) in _GROUPED_MATMULS:
        builder.refuse(
            f"`{kind_of(overload)}` is called outside a module of experts",
            note="the sizes of its groups are only known when the model runs",
            help="give the module transformers' experts interface; see docs/experts.md",
        )
    if overload is aten.lift_fresh.default and not isinstance(args[0], Traced):
        return Traced.of(builder, recorder.adopt(args[0]).node)  # New, so it may be written to.
    args, kwargs = map_tensors((args, kwargs), recorder.adopt)
    if overload not in _RULES and inplace.written_arguments(overload):
        results = _record(recorder, *inplace.functional_call(recorder, overload, args, kwargs))
        return inplace.store(recorder, overload, args, kwargs, results)
    return _record(recorder, overload, args, kwargs)


def _record(recorder: Recorder, overload: Overload, args: Any, kwargs: Any) -> Any:
    args, kwargs = mixed.reconcile(recorder, overload, args, kwargs)
    mixed.refuse_unlike_factors(recorder, overload, args)
    if rule := _RULES.get(overload):
        return rule(recorder, *args, **kwargs)
    return recorder.call(overload, *args, **kwargs)


def _detach(recorder: Recorder, tensor: Traced) -> Traced:
    view = memory.View(tensor.slot, tensor.node, detached=True)
    return Traced.of(recorder.builder, recorder.builder.detach(view.operand), tensor.stride(), view)


def _view(recorder: Recorder, tensor: Traced, shape: list[int]) -> Traced:
    try:
        return recorder.call(aten.view.default, tensor, shape)
    except (RuntimeError, ValueError):
        # Real attention kernels lay their results out otherwise than the meta kernel does.
        return recorder.call(aten.reshape.default, tensor, shape)


def _embedding(recorder: Recorder, table: Traced, indices: Traced, *options: Any) -> Traced:
    if indices.numel() and constants.is_known(indices.node):
        last = int(indices.value().max())
        if last >= len(table):
            recorder.builder.refuse(
                f"the model looks up position {last} in a table of {len(table)} rows",
                key="train.seq_len",
                help=f"lower `train.seq_len` by at least {last + 1 - len(table)}",
            )
    return recorder.call(aten.embedding.default, table, indices, *options)


def _is_mask(index: Traced | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(recorder: Recorder, indices: list[Any]) -> list[Any]:
    """Replace each mask by the positions that it selects, whose number must be known."""
    positions = []
    for index in indices:
        if _is_mask(index):
            require_known_shape(recorder.builder, "a selection by a mask", index)
            positions += recorder.call(aten.unbind.int, _nonzero(recorder, index), 1)
        else:
            positions.append(index)
    return positions


def _nonzero(recorder: Recorder, mask: Traced) -> Traced:
    require_known_shape(recorder.builder, "`nonzero`", mask)
    return recorder.call(aten.nonzero_static.default, mask, size=int(mask.value().count_nonzero()))


def _index(recorder: Recorder, tensor: Traced, indices: list[Any]) -> Traced:
    return recorder.call(aten.index.Tensor, tensor, _without_masks(recorder, indices))


def _index_put(
    recorder: Recorder, tensor: Traced, indices: list[Any], values: Traced, accumulate: bool = False
) -> Traced:
    *skipped, mask = indices
    fills = values.ndim == 0 and not accumulate and all(index is None for index in skipped)
    if fills and mask is not None and mask.dtype == torch.bool:
        # `x[mask] = number` needs no count of the selected elements.
        for _ in range(tensor.ndim - len(skipped) - mask.ndim):
            mask = recorder.call(aten.unsqueeze.default, mask, -1)
        return recorder.call(aten.where.self, mask, values, tensor)
    indices = _without_masks(recorder, indices)
    return recorder.call(aten.index_put.default, tensor, indices, values, accumulate)


def _reading(overload: Overload) -> Callable[..., Any]:
    """An operator that turns tensors into a Python value."""

    def rule(recorder: Recorder, *args: Any) -> Any:
        return overload(*map_tensors(args, Traced.value))

    return rule


def _without_statistics(overload: Overload, updates: str) -> Callable[..., Any]:
    """A norm that writes to its running statistics, though its schema does not say so."""

    def rule(recorder: Recorder, *args: Any) -> Any:
        given = named_arguments(overload, args, {})
        if given[updates] and (mean := given["running_mean"]) is not None:
            memory.refuse_state(recorder.builder, mean.slot.owner or "running statistics")
        return recorder.call(overload, *args)

    return rule


def _with_dimensions(overload: Overload) -> Callable[..., Any]:
    """The IR names no overload, and `std(x, None)` would pass for `std(x, unbiased=False)`."""

    def rule(recorder: Recorder, tensor: Traced, dims: Any = None, **options: Any) -> Any:
        return recorder.call(overload, tensor, dims or list(range(tensor.ndim)), **options)

    return rule


_SPREADS = [aten.std, aten.var, aten.std_mean, aten.var_mean]
_READERS = [aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.allclose]
_RULES: dict[Overload, Callable[..., Any]] = {
    aten.detach.default: _detach,
    aten.view.default: _view,
    aten.embedding.default: _embedding,
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.copy_.default: inplace.copy,
    aten.fill_.Tensor: inplace.copy,
    aten.fill_.Scalar: inplace.fill,
    aten.zero_.default: inplace.fill,
    aten.batch_norm.default: _without_statistics(aten.batch_norm.default, "training"),
    aten.native_batch_norm.default: _without_statistics(aten.native_batch_norm.default, "training"),
    aten.instance_norm.default: _without_statistics(aten.instance_norm.default, "use_input_stats"),
    **{spread.correction: _with_dimensions(spread.correction) for spread in _SPREADS},
    **{reader.default: _reading(reader.default) for reader in _READERS},
}
