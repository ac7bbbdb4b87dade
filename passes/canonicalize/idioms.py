"""Operations that models spell out in several operators, recognised by their structure."""

import math
from collections.abc import Container, Iterator
from typing import Any

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Op, Value
from shardwright.passes.canonicalize.spellings import reshape
from shardwright.passes.dataflow import depends_on

Bindings = dict[str, Any]
_COMMUTATIVE = frozenset({"add", "mul"})


def match(b: Builder, pattern: Any, arg: Any, bound: Bindings) -> Iterator[Bindings]:
    """Every way in which `arg` fits `pattern`.

    A pattern is a name, which binds; a list `[kind, *patterns]` for an operator and its leading
    arguments; a tuple of patterns; or a number.
    """
    if isinstance(pattern, str):
        if bound.get(pattern, arg) == arg:
            yield {**bound, pattern: arg}
    elif isinstance(pattern, list):
        if op := b.made_by(arg, pattern[0]):
            yield from _match_op(b, pattern, op, bound)
    elif isinstance(pattern, tuple):
        if not isinstance(arg, tuple) or len(arg) != len(pattern):
            return
        if not pattern:
            yield bound
            return
        for partial in match(b, pattern[0], arg[0], bound):
            yield from match(b, pattern[1:], arg[1:], partial)
    elif isinstance(arg, int | float) and math.isclose(arg, pattern, rel_tol=1e-8):
        yield bound


def _match_op(b: Builder, pattern: list[Any], op: Op, bound: Bindings) -> Iterator[Bindings]:
    kind, *patterns = pattern
    if op.kind == kind and not op.kwargs:
        args = op.args[: len(patterns)]
        yield from match(b, tuple(patterns), args, bound)
        if kind in _COMMUTATIVE:
            yield from match(b, tuple(patterns), args[::-1], bound)


_MEAN_SQUARE = ["mean", ["pow", "x", 2], ("dim",), True]
_RMS = ["mul", "x", ["rsqrt", ["add", _MEAN_SQUARE, "eps"]]]
_ROTATED = ["cat", (["neg", "second"], "first"), "dim"]
_ROTARY = ["add", ["mul", "x", "cos"], ["mul", _ROTATED, "sin"]]
_COMPLEX_ROTARY = ["view_as_real", ["mul", ["view_as_complex", "pairs"], "turn"]]
_CUBIC = ["add", "x", ["mul", ["pow", "x", 3], 0.044715]]
_GELU = ["mul", ["mul", "x", 0.5], ["add", ["tanh", ["mul", _CUBIC, math.sqrt(2 / math.pi)]], 1]]


def recognize(b: Builder, op: Op, trainable: Container[str]) -> Value | None:
    if any(result.dtype.is_complex for result in op.results):
        return None
    for found in _match_op(b, _RMS, op, {}):
        x = found["x"]
        if found["dim"] in (-1, x.ndim - 1) and isinstance(found["eps"], int | float):
            return b("rms_normalize", x, found["eps"])
    for found in _match_op(b, _ROTARY, op, {}):
        if _is_rotary(b, op, found, trainable):
            return b("rotary", found["x"], found["cos"], found["sin"])
    for found in _match_op(b, _COMPLEX_ROTARY, op, {}):
        if isinstance(found["turn"], Value) and found["turn"].dtype.is_complex:
            return _complex_product(b, found["pairs"], found["turn"])
    for found in _match_op(b, _GELU, op, {}):
        return b("gelu", found["x"], approximate="tanh")
    if op.kind == "matmul" and op.args[1].ndim == 2:
        return _matmul_as_linear(b, *op.args)
    if op.kind == "reshape":
        return _linear_without_flattening(b, op)
    return None


def _is_rotary(b: Builder, op: Op, found: Bindings, trainable: Container[str]) -> bool:
    x, tables = found["x"], (found["cos"], found["sin"])
    if not all(isinstance(value, Value) for value in (x, *tables)) or x.type != op.result.type:
        return False
    last, half = x.ndim - 1, x.shape[-1] // 2
    halves = found["first"], found["second"]
    split = b.made_by(halves[0], "split_with_sizes")
    slices = [b.made_by(piece, "slice") for piece in halves]
    if split:
        in_halves = split.args == (x, (half, half), last) and split.results == halves
    else:
        wanted = [(x, last, 0, half, 1), (x, last, half, 2 * half, 1)]
        in_halves = [piece and piece.args for piece in slices] == wanted
    fits = found["dim"] == last and all(table.shape[-1:] == (2 * half,) for table in tables)
    return in_halves and fits and not any(depends_on(t, b.producers, trainable) for t in tables)


def _complex_product(b: Builder, pairs: Value, turn: Value) -> Value:
    """In real numbers, which unlike complex ones can be split among ranks."""
    x, y = b.emit("unbind", pairs, pairs.ndim - 1)
    cos, sin = b("real", turn), b("imag", turn)
    real = b("sub", b("mul", x, cos), b("mul", y, sin))
    imaginary = b("add", b("mul", x, sin), b("mul", y, cos))
    return b("stack", (real, imaginary), real.ndim)


def _matmul_as_linear(b: Builder, x: Value, matrix: Value) -> Value:
    if transpose := b.made_by(matrix, "transpose"):
        return b("linear", x, transpose.args[0], None)
    return b("linear", x, matrix, None, transposed=True)


def _linear_without_flattening(b: Builder, op: Op) -> Value | None:
    """reshape(linear(reshape(x))), as GPT-2's Conv1D has it, is a linear on x."""
    linear = b.made_by(op.args[0], "linear")
    if linear is None or not (flatten := b.made_by(linear.args[0], "reshape")):
        return None
    x = flatten.args[0]
    if x.shape[-1:] != flatten.result.shape[-1:]:
        return None
    return reshape(b, b("linear", x, *linear.args[1:], **linear.kwargs), op.result.shape)
