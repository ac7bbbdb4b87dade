"""The parts of the text that need no context: names, numbers, types and arguments."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from lark import Token, Tree

from shardwright.ir.diagnostics import nearest
from shardwright.ir.text.vocabulary import DTYPES
from shardwright.ir.types import Shard, TensorType, Tiling, Whole

Node = Any
"""A Lark tree or token. The grammar, not the type checker, knows which."""
T = TypeVar("T")

_WHOLE = {placement.value: placement for placement in Whole}


class Mistake(Exception):
    """Text that fits the grammar but means nothing. `parse_ir` reports it at `token`."""

    def __init__(self, node: Node, message: str, help: str | None = None) -> None:
        super().__init__(message)
        self.token: Token = node if isinstance(node, Token) else next(node.scan_values(bool))
        self.help = help


def look_up(table: Mapping[str, T], token: Token, what: str) -> T:
    if token not in table:
        guess = nearest(token, table)
        raise Mistake(token, f"unknown {what} `{token}`", guess and f"did you mean `{guess}`?")
    return table[token]


def declare(table: dict[Any, T], token: Token, item: T) -> None:
    if read_name(token) in table:
        raise Mistake(token, f"`{read_name(token)}` is given twice")
    table[read_name(token)] = item


def read_name(token: Token | None) -> str:
    """A bare or quoted name; empty where an optional one is left out."""
    return "" if token is None else _unquote(token, str(token))


def read_hint(token: Token) -> str:
    """The hint in a value's name: `x` in `%x#1`, and none in `%7`."""
    return _unquote(token, re.sub(r"^\d+$|#\d+$", "", token.removeprefix("%")))


def _unquote(token: Token, text: str) -> str:
    try:
        return ast.literal_eval(text) if text.startswith(("'", '"')) else text
    except (SyntaxError, ValueError):
        raise Mistake(token, "this string is not valid in Python") from None


def read_number(token: Token) -> Any:
    if token.endswith("j"):
        return complex(token)
    return int(token) if token.lstrip("+-").isdigit() else float(token)


def read_tiling(token: Token) -> Tiling:
    *repeats, units, widths = token.split("x")
    return Tiling(int(units), tuple(map(int, re.findall(r"\d+", widths))), *map(int, repeats))


def read_type(tree: Node) -> TensorType:
    dtype, shape, *placements = tree.children
    result = TensorType(tuple(map(int, shape.children)), look_up(DTYPES, dtype, "dtype"))
    for axis, placement in (item.children for item in placements):
        if kind_of(placement) == "shard":
            dim, tiling = placement.children
            result = result.placed(read_name(axis), Shard(int(dim), read_tiling(tiling)))
        else:
            result = result.placed(read_name(axis), look_up(_WHOLE, placement, "placement"))
    return result


def read_arguments(
    tree: Node, read_other: Callable[[Node], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. `read_other` gives meaning to all but plain literals."""

    def read(node: Node) -> Any:
        match kind_of(node):
            case "NUMBER":
                return read_number(node)
            case "STRING":
                return read_name(node)
            case "TILING":
                return read_tiling(node)
            case "tuple":
                return tuple(map(read, node.children))
        return read_other(node)

    args = tuple(read(node) for node in tree.children if kind_of(node) != "option")
    kwargs: dict[str, Any] = {}
    for name, node in (node.children for node in tree.children if kind_of(node) == "option"):
        declare(kwargs, name, read(node))
    return args, kwargs


def kind_of(node: Node) -> str:
    """The grammar's name for a tree's rule or a token's terminal."""
    return str(node.data) if isinstance(node, Tree) else node.type
