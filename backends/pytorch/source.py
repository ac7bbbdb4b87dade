"""Python as text: literals, names, expressions, and lines that fit the page."""

import builtins
import json
import keyword
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

WIDTH = 100
COMPARISON, BIT_OR, BIT_AND, SUM, PRODUCT, UNARY, POWER, ATOM = range(8)


@dataclass(frozen=True)
class Expr:
    text: str
    precedence: int = ATOM

    def at(self, precedence: int) -> str:
        """The text, in brackets if it binds less tightly than this."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def literal(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, str):
        return Expr(json.dumps(value) if value.isascii() else repr(value))
    if isinstance(value, tuple):
        return Expr(tuple_of(literal(item).text for item in value))
    if isinstance(value, torch.dtype):
        return Expr(str(value))
    if isinstance(value, complex):
        return call("complex", value.real, value.imag)
    if value == torch.finfo(torch.float32).min:
        return Expr("torch.finfo(torch.float32).min")
    text = repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        text = re.sub("(inf|nan)", r"torch.\1", text)
    return Expr(text, UNARY if text.startswith("-") else ATOM)


def tuple_of(items: Iterable[str]) -> str:
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def call(function: str, /, *args: Any, **kwargs: Any) -> Expr:
    named = (f"{name}={literal(arg).text}" for name, arg in kwargs.items())
    return Expr(f"{function}({', '.join([*(literal(arg).text for arg in args), *named])})")


def identifier(word: str, reserved: Iterable[str] = ()) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", word).strip("_") or "value"
    name = f"x_{name}" if name[0].isdigit() else name
    shadows = keyword.iskeyword(name) or hasattr(builtins, name) or name in {*reserved, *"lIO"}
    return f"{name}_" if shadows else name


def prose(text: str) -> str:
    """A user's words, made safe inside a comment or a docstring."""
    plain = "".join(c if c.isascii() and c.isprintable() else "?" for c in text)
    return plain.replace("\\", "/").replace('"""', "'''")


@dataclass(frozen=True)
class _Line:
    depth: int
    code: str = ""
    comment: str = ""

    def render(self) -> list[str]:
        indent = "    " * self.depth
        if not self.code:
            text = f"{indent}# {self.comment}" if self.comment else ""
            return [text if len(text) <= WIDTH else text[: WIDTH - 3] + "..."]
        if self.code.startswith('"""'):
            return [indent + self.code]
        lines = _wrap(indent, self.code)
        remarked = f"{lines[-1]}  # {self.comment}"
        return [*lines[:-1], remarked] if self.comment and len(remarked) <= WIDTH else lines


class Lines:
    """A piece of a file. Statements are wrapped when it is printed, at their final depth."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._depth = 0

    def add(self, *statements: str) -> None:
        self._lines += [_Line(self._depth, statement) for statement in statements]

    def extend(self, other: "Lines") -> None:
        self._lines += [replace(line, depth=self._depth + line.depth) for line in other._lines]

    def replace(self, old: str, new: str) -> None:
        self._lines = [replace(line, code=line.code.replace(old, new)) for line in self._lines]

    def remark(self, text: str) -> None:
        """Comment on the last statement, if its line has room."""
        self._lines[-1] = replace(self._lines[-1], comment=prose(text))

    def comment(self, text: str) -> None:
        # A comment that came with the text is dropped: it could be a directive to a linter.
        self._lines.append(_Line(self._depth, comment=prose(text).partition(" # ")[0].rstrip()))

    def docstring(self, text: str) -> None:
        self.add(f'"""{prose(text)}"""')

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def code(self) -> str:
        """The statements alone, with no comments and nothing inside strings."""
        return re.sub(_STRING, '""', "\n".join(line.code for line in self._lines))

    def __str__(self) -> str:
        return "".join(f"{text}\n" for line in self._lines for text in line.render())


_STRING = r"""\"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_TOKENS = re.compile(_STRING + r"|[][(){},]| (?:[-+*/@&|]|\+?=) ")


def _wrap(indent: str, statement: str, bracketed: bool = False) -> list[str]:
    """Break a long statement inside its last brackets, or else before its operators."""
    if len(indent + statement) <= WIDTH:
        return [indent + statement]
    groups, operators = _outline(statement)
    inner = indent + "    "
    assignment = next((token for token in operators if "=" in token[0]), None)
    operators = [token for token in operators if token is not assignment]
    marks = max(groups, key=lambda group: group[-1] - group[0], default=None)
    is_subscript = marks and statement[marks[0] - 1] == "[" and len(marks) == 2
    if marks and not is_subscript and not operators and len(indent) + marks[0] <= WIDTH:
        head, tail = statement[: marks[0]], statement[marks[-1] - 1 :]
        return [indent + head, *_wrap_items(inner, statement, marks), indent + tail]
    if assignment:
        target, value = statement[: assignment.end()], statement[assignment.end() :]
        return [f"{indent}{target}(", *_wrap(inner, value, True), f"{indent})"]
    if operators and bracketed:
        sums = [token for token in operators if token[0] in (" + ", " - ")]
        edges = [0, *(token.start() + 1 for token in sums or operators), len(statement)]
        return [indent + statement[a:b].rstrip() for a, b in pairwise(edges)]
    if statement.startswith("return "):
        return [
            f"{indent}return (",
            *_wrap(inner, statement.removeprefix("return "), True),
            f"{indent})",
        ]
    return [indent + statement]


def _wrap_items(indent: str, statement: str, marks: list[int]) -> list[str]:
    inside = statement[marks[0] : marks[-1] - 1]
    if len(indent + inside) <= WIDTH or len(marks) == 2:
        return _wrap(indent, inside, True)
    if re.fullmatch(r"[\w., ]+", inside):  # A list of names reads best as a paragraph.
        return textwrap.wrap(inside, WIDTH, initial_indent=indent, subsequent_indent=indent)
    items = (statement[a : b - 1].strip() for a, b in pairwise(marks))
    return [line for item in items if item for line in _wrap(indent, f"{item},", True)]


def _outline(statement: str) -> tuple[list[list[int]], list[re.Match[str]]]:
    """Each outermost pair of brackets, as the ends of its brackets and commas; and the operators
    outside all brackets."""
    groups: list[list[int]] = []
    operators = []
    depth = 0
    for token in _TOKENS.finditer(statement):
        opens, closes = token[0] in "([{", token[0] in ")]}"
        depth -= closes
        if depth == 0 and opens:
            groups.append([token.end()])
        elif (depth == 0 and closes) or (depth == 1 and token[0] == ","):
            groups[-1].append(token.end())
        elif depth == 0 and token[0].startswith(" "):
            operators.append(token)
        depth += opens
    return groups, operators
