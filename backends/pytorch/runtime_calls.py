"""How the operators are written that call the runtime, or read what it hands to a block."""

from typing import Any

from shardwright.backends.pytorch.source import Expr, call, literal
from shardwright.backends.pytorch.spelling import Spelling, function, given
from shardwright.ir import context, dispatch, operators
from shardwright.ir.autocast import HALF
from shardwright.ir.graph import Op
from shardwright.ir.joined import label
from shardwright.ir.types import Shard


def _layer_norm(op: Op, /, *args: Any) -> Expr:
    return call("kernels.layer_norm" if op.args[0].dtype in HALF else f"torch.{op.kind}", *args)


def _layer_norm_backward(op: Op, dy: Expr, x: Expr, shape: tuple[int, ...], *rest: Any) -> Expr:
    options = {"dims": len(shape)} if len(shape) > 1 else {}
    return call("kernels.layer_norm_backward", dy, x, *given(rest[:-1]), **options)


def _entry(table: str) -> Spelling:
    return lambda op, name: Expr(f"{table}[{literal(label(name)).text}]")


def _kernel(name: str) -> Spelling:
    """A runtime function that learns which part of a split table it has, where there is an axis."""

    def spell(op: Op, /, *args: Any, axis: str | None = None, **options: Any) -> Expr:
        options |= {"part": Expr(f"{axis}.index")} if axis else {}
        return call(name, *given(args), **options)

    return spell


def _lookup(op: Op, table: Expr, ids: Expr, _: int | None, axis: str | None = None) -> Expr:
    if axis:
        return _kernel("kernels.lookup_part")(op, table, ids, axis=axis)
    return call("F.embedding", ids, table)


def _into_gradient(spell: Spelling) -> Spelling:
    return lambda op, name, *args, **kwargs: spell(op, _entry("dw")(op, name), *args, **kwargs)


def _accumulate(op: Op, grad: Expr, x: Expr) -> Expr:
    if op.args[1].dtype in HALF:
        return call("kernels.add_widened", grad, x)
    return Expr(f"{grad.text} += {x.text}")


def _add_squares(op: Op, x: Expr, quantity: str) -> Expr:
    options = {"split": True} if op.args[0].type.placements else {}
    return call(f"watch.{quantity}", op.origin.module, x, **options)


def _check(op: Op, x: Expr, site: int, operator: str, **options: Any) -> Expr:
    return call("check", x, site, **options)


def _attention(op: Op, /, *args: Any, scale: Any, **options: Any) -> Expr:
    name = "attention.forward" if op.kind == "attention" else "attention.backward"
    return call(name, *given(args), scale=scale, **{k: v for k, v in options.items() if v})


def _across_positions(op: Op, /, *args: Any, axis: str, ranks: int) -> Expr:
    return call(f"zigzag.{op.kind}", *args, Expr(axis))


def _ring(op: Op, /, *args: Any, axis: str, scale: Any, causal: bool, **_: Any) -> Expr:
    name = "ring.forward" if op.kind == "ring_attention" else "ring.backward"
    options = {"causal": True} if causal else {}
    return call(name, *(x for x in args if x is not None), Expr(axis), scale=scale, **options)


def _dispatch(op: Op, x: Expr, other: Expr, *_: Any, async_op: bool = False, **__: Any) -> Expr:
    axis = [Expr(op.kwargs["axis"])] if "axis" in op.kwargs else []
    return call(f"dispatch.{op.kind}", x, other, *axis, **({"async_op": True} if async_op else {}))


def _tiling(op: Op, axis: str) -> Expr:
    placements = (value.type.placement(axis) for value in (*op.operands, *op.results))
    shard = next(placement for placement in placements if isinstance(placement, Shard))
    tiling = shard.tiling
    options: dict[str, Any] = {"widths": tiling.widths} if tiling.widths != (1,) else {}
    options |= {"repeats": tiling.repeats} if tiling.repeats > 1 else {}
    return call("shards.Tiling", dim=shard.dim, units=tiling.units, **options)


def _reshard(op: Op, x: Expr, axis: str, **options: Any) -> Expr:
    return call(f"shards.{op.kind}", x, Expr(axis), _tiling(op, axis), **options)


def _mask_padding(op: Op, x: Expr, fill: float, axis: str) -> Expr:
    return call("shards.mask_padding", x, Expr(axis), _tiling(op, axis), *([fill] if fill else []))


_KERNELS = "outer_sum lookup_backward rms_normalize rms_normalize_backward rotary rotary_backward"
_FUSED = "gated gated_backward rotary_heads rotary_heads_backward"
_EXPERTS = """
    sort_by_expert spread_rows grouped_linear combine_rows combine_rows_backward grouped_outer
    grouped_sum
"""
_LOSSES = [
    f"{kind}cross_entropy{direction}"
    for kind in ("", "shard_", "merge_")
    for direction in ("", "_backward")
]

RUNTIME_CALLS: dict[str, Spelling] = {
    **{kind: _kernel(f"kernels.{kind}") for kind in _KERNELS.split()},
    **{kind: _kernel(f"fused.{kind}") for kind in _FUSED.split()},
    **{kind: function(f"experts.{kind}") for kind in _EXPERTS.split()},
    **{kind: function(f"balance.{kind}") for kind in ("count_choices", "balance_gradient")},
    **dict.fromkeys(dispatch.SIGNATURES, _dispatch),
    **{kind: _kernel(f"losses.{kind}") for kind in (*_LOSSES, "log_sums")},
    **dict.fromkeys(["all_gather", "reduce_scatter", "take_shard"], _reshard),
    **dict.fromkeys(["attention", "attention_backward"], _attention),
    **dict.fromkeys([context.OWN_POSITIONS, *context.COLLECTIVES], _across_positions),
    **dict.fromkeys(context.RINGS, _ring),
    "weight": _entry("w"),
    "scalar": _entry("scalars"),
    "constant": _entry("constants"),
    "batch": lambda op, name: Expr(
        f"batch.{name}" if name in operators.TOKEN_FIELDS else f"batch[{literal(name).text}]"
    ),
    "loss_scale": lambda op: Expr("loss_scale"),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "scaled_rms_norm": function("fused.rms_norm"),
    "scaled_rms_norm_backward": function("fused.rms_norm_backward"),
    "lookup": _lookup,
    "mask_padding": _mask_padding,
    "add_squares": _add_squares,
    "check_value": _check,
    "check_gradient": _into_gradient(_check),
    "accumulate": _into_gradient(_accumulate),
    "accumulate_outer": lambda op, name, a, b: call("dw.add_outer", label(name), a, b),
    "accumulate_grouped": lambda op, *args: call("experts.add_outer", Expr("dw"), *args),
    "accumulate_rows": _into_gradient(_kernel("kernels.add_rows")),
}
