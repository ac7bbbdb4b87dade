"""How each operator is written in PyTorch. One without a row is called through `torch.ops`."""

from collections.abc import Callable
from typing import Any

from shardwright.backends.pytorch import source
from shardwright.backends.pytorch.source import ATOM, Expr, call, literal
from shardwright.ir import aten, context, dispatch, operators
from shardwright.ir.autocast import HALF
from shardwright.ir.footprint import overwrites
from shardwright.ir.graph import DEVICE, Op, Value
from shardwright.ir.joined import label
from shardwright.ir.types import Shard

CHUNK = "chunk"
"""The variable that holds the slice of a loop over chunks."""

Spelling = Callable[..., Expr]
"""Takes the operator, then its arguments with each value as an expression."""


def expression(op: Op, operand: Callable[[Value], Expr], over: int | None = None) -> Expr:
    """With `over`, the result is written over the argument at that position."""

    def convert(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(convert, arg))
        return operand(arg) if isinstance(arg, Value) else Expr("device") if arg is DEVICE else arg

    kwargs = {name: convert(arg) for name, arg in op.kwargs.items()}
    args = convert(op.args)
    if over is not None:
        return _in_place(op, args[over], *args[:over], *args[over + 1 :], **kwargs)
    return SPELLINGS.get(op.kind, _through_torch_ops)(op, *args, **kwargs)


def _in_place(op: Op, x: Expr, /, *args: Any, **kwargs: Any) -> Expr:
    if op.kind in overwrites.KERNELS:
        return SPELLINGS[op.kind](op, x, *args, **kwargs, inplace=True)
    if op.kind in overwrites.GRADIENTS:
        return call("fused.in_place", Expr(f"aten.{op.kind}"), x, *args, **kwargs)
    if op.kind in ("silu", "gelu"):
        return call(f"aten.{op.kind}_", x, **kwargs)
    return call(f"{x.at(ATOM)}.{op.kind}_", *args, **kwargs)


def _through_torch_ops(op: Op, /, *args: Any, **kwargs: Any) -> Expr:
    # The IR has no strides, and some kernels misread a tensor that is not contiguous.
    if not (aten.is_pointwise(op.kind) or aten.may_alias(op.kind)):
        args = tuple(map(_contiguous, op.args, args))
    return call(f"torch.ops.{op.kind}" if "." in op.kind else f"aten.{op.kind}", *args, **kwargs)


def _contiguous(original: Any, arg: Any) -> Any:
    if isinstance(original, tuple):
        return tuple(map(_contiguous, original, arg))
    is_tensor = isinstance(original, Value) and original.ndim > 0
    return Expr(f"{arg.at(ATOM)}.contiguous()") if is_tensor else arg


def _given(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _given(args[:-1]) if args and args[-1] is None else args


def function(name: str) -> Spelling:
    return lambda op, /, *args, **kwargs: call(name, *_given(args), **kwargs)


def method(op: Op, /, x: Any, *args: Any, **kwargs: Any) -> Expr:
    if not isinstance(x, Expr):
        return _through_torch_ops(op, x, *args, **kwargs)
    name = "split" if op.kind == "split_with_sizes" else op.kind
    return call(f"{x.at(ATOM)}.{name}", *_given(args), **kwargs)


def infix(symbol: str, precedence: int) -> Spelling:
    def spell(op: Op, /, *args: Any, **kwargs: Any) -> Expr:
        if kwargs or len(args) != 2:
            return _through_torch_ops(op, *args, **kwargs)
        chains = precedence not in (source.COMPARISON, source.POWER)
        left, right = literal(args[0]), literal(args[1])
        return Expr(
            f"{left.at(precedence + (not chains))} {symbol} {right.at(precedence + 1)}", precedence
        )

    return spell


def prefix(symbol: str) -> Spelling:
    return lambda op, x: Expr(symbol + x.at(source.POWER), source.UNARY)


def _sizes(op: Op, x: Expr, sizes: tuple[int, ...]) -> Expr:
    return method(op, x, *(sizes or [()]))


def _reduction(op: Op, /, x: Expr, dims: Any = None, keepdim: bool = False, **kwargs: Any) -> Expr:
    dims = dims[0] if isinstance(dims, tuple) and len(dims) == 1 else dims
    if keepdim:
        return call(f"{x.at(ATOM)}.{op.kind}", dims, keepdim=True, **kwargs)
    return method(op, x, dims, **kwargs)


def _subscript(op: Op, x: Expr, dim: int, index: str) -> Expr:
    is_last = dim == op.args[0].ndim - 1 and dim > 1
    return Expr(f"{x.at(ATOM)}[{'..., ' if is_last else ':, ' * dim}{index}]")


def _slice(op: Op, x: Expr, dim: int, start: int, end: int, step: int) -> Expr:
    bounds = f"{start or ''}:{'' if end >= op.args[0].shape[dim] else end}"
    return _subscript(op, x, dim, bounds if step == 1 else f"{bounds}:{step}")


def _index(op: Op, x: Expr, indices: tuple[Expr | None, ...]) -> Expr:
    return Expr(f"{x.at(ATOM)}[{', '.join(index.text if index else ':' for index in indices)}]")


def chunk_of(x: Expr, dim: int) -> Expr:
    """The part of a whole tensor that belongs to the current turn of a loop over chunks."""
    return Expr(f"{x.at(ATOM)}[{':, ' * dim}{CHUNK}]")


def _chunk(op: Op, x: Expr, dim: int, size: int) -> Expr:
    part = chunk_of(x, dim)
    return Expr(f"{part.text}.contiguous()") if operators.copies_chunk(op) else part


def _linear(
    op: Op, x: Expr, weight: Expr, bias: Expr | None, transposed: bool = False, onednn: bool = False
) -> Expr:
    if transposed and bias is None and not onednn:
        return SPELLINGS["matmul"](op, x, weight)
    weight = Expr(f"{weight.at(ATOM)}.T") if transposed else weight
    return call("matmul.linear" if onednn else "F.linear", x, weight, *_given((bias,)))


def _layer_norm(op: Op, /, *args: Any) -> Expr:
    return call("kernels.layer_norm" if op.args[0].dtype in HALF else f"torch.{op.kind}", *args)


def _layer_norm_backward(op: Op, dy: Expr, x: Expr, shape: tuple[int, ...], *rest: Any) -> Expr:
    options = {"dims": len(shape)} if len(shape) > 1 else {}
    return call("kernels.layer_norm_backward", dy, x, *_given(rest[:-1]), **options)


def _entry(table: str) -> Spelling:
    return lambda op, name: Expr(f"{table}[{literal(label(name)).text}]")


def _kernel(name: str) -> Spelling:
    """A runtime function that learns which part of a split table it has, where there is an axis."""

    def spell(op: Op, /, *args: Any, axis: str | None = None, **options: Any) -> Expr:
        options |= {"part": Expr(f"{axis}.index")} if axis else {}
        return call(name, *_given(args), **options)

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
    return call(name, *_given(args), scale=scale, **{k: v for k, v in options.items() if v})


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


_METHODS = """
    to unsqueeze transpose unbind split_with_sizes softmax log_softmax cumsum flip masked_fill tril
    triu cos sin exp log tanh sigmoid relu sqrt rsqrt abs reciprocal erf logical_not
    repeat_interleave flatten unflatten
"""
_TORCH = """
    tensor arange zeros ones full zeros_like ones_like full_like cat stack where native_dropout
    outer maximum minimum
"""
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
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(_METHODS.split(), method),
    **dict.fromkeys(["reshape", "expand", "permute", "repeat"], _sizes),
    **dict.fromkeys(["sum", "mean"], _reduction),
    **{kind: function(f"torch.{kind}") for kind in _TORCH.split()},
    **{kind: function(f"F.{kind}") for kind in ("silu", "gelu")},
    **{kind: _kernel(f"kernels.{kind}") for kind in _KERNELS.split()},
    **{kind: _kernel(f"fused.{kind}") for kind in _FUSED.split()},
    **{kind: function(f"experts.{kind}") for kind in _EXPERTS.split()},
    **{kind: function(f"balance.{kind}") for kind in ("count_choices", "balance_gradient")},
    **dict.fromkeys(dispatch.SIGNATURES, _dispatch),
    **{kind: _kernel(f"losses.{kind}") for kind in (*_LOSSES, "log_sums")},
    **{kind: infix(symbol, source.COMPARISON) for kind, symbol in _COMPARISONS.items()},
    **dict.fromkeys(["all_gather", "reduce_scatter", "take_shard"], _reshard),
    **dict.fromkeys(["attention", "attention_backward"], _attention),
    **dict.fromkeys([context.OWN_POSITIONS, *context.COLLECTIVES], _across_positions),
    **dict.fromkeys(context.RINGS, _ring),
    "add": infix("+", source.SUM),
    "sub": infix("-", source.SUM),
    "mul": infix("*", source.PRODUCT),
    "div": infix("/", source.PRODUCT),
    "matmul": infix("@", source.PRODUCT),
    "pow": infix("**", source.POWER),
    "__and__": infix("&", source.BIT_AND),
    "__or__": infix("|", source.BIT_OR),
    "neg": prefix("-"),
    "bitwise_not": prefix("~"),
    "weight": _entry("w"),
    "scalar": _entry("scalars"),
    "constant": _entry("constants"),
    "batch": lambda op, name: Expr(
        f"batch.{name}" if name in operators.TOKEN_FIELDS else f"batch[{literal(name).text}]"
    ),
    "loss_scale": lambda op: Expr("loss_scale"),
    "bitcast": lambda op, x, dtype: call(f"{x.at(ATOM)}.contiguous().view", dtype),
    "view_as_complex": lambda op, x: call("torch.complex", Expr(f"*{x.at(ATOM)}.unbind(-1)")),
    "_softmax_backward_data": function("aten._softmax_backward_data"),
    "slice": _slice,
    "index": _index,
    "take_chunk": _chunk,
    "select": lambda op, x, dim, index: _subscript(op, x, dim, str(index)),
    "einsum": lambda op, equation, operands, **_: call("torch.einsum", equation, *operands),
    "linear": _linear,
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
