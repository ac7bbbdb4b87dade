"""How each operator is written in PyTorch. One without a row is called through `torch.ops`."""

from collections.abc import Callable
from typing import Any

from shardwright.backends.pytorch import source
from shardwright.backends.pytorch.runtime_calls import RUNTIME_CALLS
from shardwright.backends.pytorch.source import ATOM, Expr, call, literal
from shardwright.backends.pytorch.spelling import Spelling, function, given
from shardwright.ir import aten, operators
from shardwright.ir.footprint import overwrites
from shardwright.ir.graph import DEVICE, Op, Value

CHUNK = "chunk"
"""The variable that holds the slice of a loop over chunks."""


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
    name = aten.unambiguous_name(op.kind, op.args, op.kwargs)
    return call(f"torch.ops.{name}" if "." in op.kind else f"aten.{name}", *args, **kwargs)


def _contiguous(original: Any, arg: Any) -> Any:
    if isinstance(original, tuple):
        return tuple(map(_contiguous, original, arg))
    is_tensor = isinstance(original, Value) and original.ndim > 0
    return Expr(f"{arg.at(ATOM)}.contiguous()") if is_tensor else arg


def method(op: Op, /, x: Any, *args: Any, **kwargs: Any) -> Expr:
    if not isinstance(x, Expr):
        return _through_torch_ops(op, x, *args, **kwargs)
    name = "split" if op.kind == "split_with_sizes" else op.kind
    return call(f"{x.at(ATOM)}.{name}", *given(args), **kwargs)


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
    return call("matmul.linear" if onednn else "F.linear", x, weight, *given((bias,)))


_METHODS = """
    to unsqueeze transpose unbind split_with_sizes softmax log_softmax cumsum flip masked_fill tril
    triu cos sin exp log tanh sigmoid relu sqrt rsqrt abs reciprocal erf logical_not
    repeat_interleave flatten unflatten
"""
_TORCH = """
    tensor arange zeros ones full zeros_like ones_like full_like cat stack where native_dropout
    outer maximum minimum
"""
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

SPELLINGS: dict[str, Spelling] = {
    **RUNTIME_CALLS,
    **dict.fromkeys(_METHODS.split(), method),
    **dict.fromkeys(["reshape", "expand", "permute", "repeat"], _sizes),
    **dict.fromkeys(["sum", "mean"], _reduction),
    **{kind: function(f"torch.{kind}") for kind in _TORCH.split()},
    **{kind: function(f"F.{kind}") for kind in ("silu", "gelu")},
    **{kind: infix(symbol, source.COMPARISON) for kind, symbol in _COMPARISONS.items()},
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
    "bitcast": lambda op, x, dtype: call(f"{x.at(ATOM)}.contiguous().view", dtype),
    "view_as_complex": lambda op, x: call("torch.complex", Expr(f"*{x.at(ATOM)}.unbind(-1)")),
    "_softmax_backward_data": function("aten._softmax_backward_data"),
    "slice": _slice,
    "index": _index,
    "take_chunk": _chunk,
    "select": lambda op, x, dim, index: _subscript(op, x, dim, str(index)),
    "einsum": lambda op, equation, operands, **_: call("torch.einsum", equation, *operands),
    "linear": _linear,
}
