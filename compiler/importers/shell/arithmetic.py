"""The shell's whole-number arithmetic. Python parses it, and nothing evaluates it but this."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from shardwright.compiler.importers.shell.scanner import MAX_DEPTH

_LIMIT = 2**63
_LONGEST = 1000


def _divide(a: int, b: int) -> int:
    """Towards zero, as in C."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b),
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else _LIMIT,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(text: str, variable: Callable[[str], str]) -> int | None:
    """None if the value is unknown, beyond 64 bits, or needs an operator that is not here."""
    try:
        return _Evaluation(variable).of(text, 0)
    except (ValueError, SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
        return None


class _Evaluation:
    def __init__(self, variable: Callable[[str], str]) -> None:
        self.variable, self.left = variable, _LONGEST

    def of(self, text: str, depth: int) -> int:
        self.left -= len(text)
        if depth > MAX_DEPTH or self.left < 0 or re.search(r"#|--|\+\+", text):
            raise ValueError(text)
        text = re.sub(r"\b0+(?=\d)", "0o", " ".join(text.split()) or "0")
        if choice := re.fullmatch(r"([^?:]+)\?([^?:]+):(.+)", text):
            return self.of(choice[2 if self.of(choice[1], depth + 1) else 3], depth + 1)
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.replace("&&", " and ").replace("||", " or "), mode="eval")
        return self.value(tree.body, depth)

    def value(self, node: ast.expr, depth: int) -> int:
        match node:
            case ast.Constant(value=int(result)):
                pass
            case ast.Name(id=name):
                result = self.of(self.variable(name), depth + 1)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                result = self.value(operand, depth) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BoolOp(op=joint, values=parts):
                combine = all if isinstance(joint, ast.And) else any
                result = combine(self.value(part, depth) for part in parts)
            case ast.BinOp(left=ast.UnaryOp(), op=ast.Pow()):
                raise ValueError("the shell and Python bind a sign differently")
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
                result = _OPERATORS[type(op)](self.value(a, depth), self.value(b, depth))
            case _:
                raise ValueError(node)
        if abs(result) >= _LIMIT:
            raise ValueError(result)
        return int(result)
