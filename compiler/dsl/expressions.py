"""Evaluates what expressions mean alike in a module's body and in its `forward`."""

import math
import operator
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Any

from lark import Token
from torch import nn

from shardwright.compiler.dsl.signatures import Argument
from shardwright.compiler.dsl.syntax import Node, Source, read_number, read_string, suggest
from shardwright.compiler.dsl.values import (
    CONSTANT,
    FLAG,
    INTEGER,
    LITERALS,
    NUMBER,
    Kind,
    describe,
)
from shardwright.ir.diagnostics import UserError


def _divide(left: float, right: float) -> float:
    """Keeps a whole quotient whole, so that `hidden / heads` can be a size."""
    return left // right if left % right == 0 else left / right


def _power(base: float, exponent: float) -> float:
    math.pow(base, exponent)  # refuses complex results, and integers too large to compute
    return base**exponent


_OPERATORS: dict[str, tuple[Callable[[Any, Any], Any], Kind]] = {
    "+": (operator.add, NUMBER),
    "-": (operator.sub, NUMBER),
    "*": (operator.mul, NUMBER),
    "/": (_divide, NUMBER),
    "//": (operator.floordiv, NUMBER),
    "%": (operator.mod, NUMBER),
    "**": (_power, NUMBER),
    "<": (operator.lt, NUMBER),
    "<=": (operator.le, NUMBER),
    ">": (operator.gt, NUMBER),
    ">=": (operator.ge, NUMBER),
    "==": (operator.eq, CONSTANT),
    "!=": (operator.ne, CONSTANT),
}


class Evaluator(ABC):
    """Has a method for each kind of expression in the grammar, which takes the node's children."""

    def __init__(self, source: Source, scope: ChainMap[str, Any]) -> None:
        self.source = source
        self.scope = scope

    def evaluate(self, node: Node) -> Any:
        return getattr(self, f"_{node.data}")(node, *node.children)

    def expect(self, kind: Kind, node: Node) -> Any:
        return self.check(kind, node, self.evaluate(node))

    def check(self, kind: Kind, node: Node, value: Any) -> Any:
        value = kind.read(value)
        if not kind.admits(value):
            raise self.source.error(
                f"{self.source.quote(node)} must be {kind.description}, but is {describe(value)}",
                node,
            )
        return value

    def bind(self, name: Token, value: Any) -> None:
        if name.lower() in LITERALS:
            raise self.source.error(f"`{name}` is reserved", name, help="choose another name")
        self.scope[str(name)] = value

    def arguments(self, nodes: Iterable[Node]) -> list[Argument]:
        arguments = []
        for node in nodes:
            keyword, value = node.children if node.data == "keyword" else (None, node)
            arguments.append(
                Argument(keyword and str(keyword), self.evaluate(value), self.source.locate(node))
            )
        return arguments

    def unknown(self, name: Token, choices: Iterable[str]) -> UserError:
        help = suggest(name, choices, "the names defined so far are")
        return self.source.error(f"`{name}` is not defined", name, help=help)

    def arithmetic(self, node: Node, left: Any, right: Any) -> Any:
        """A binary operator on values that are already evaluated."""
        left_node, sign, right_node = node.children
        if sign not in _OPERATORS:
            raise self.source.error(f"`{sign}` takes two tensors, inside `forward`", node)
        function, kind = _OPERATORS[sign]
        try:
            return function(self.check(kind, left_node, left), self.check(kind, right_node, right))
        except (ArithmeticError, ValueError):
            raise self.source.error(f"cannot compute {left} {sign} {right}", node) from None

    def entry(self, node: Node, owner: Node, length: int, position: Node) -> int:
        index = self.expect(INTEGER, position)
        if not -length <= index < length:
            raise self.source.error(
                f"{self.source.quote(owner)} has no entry {index}",
                node,
                note=f"its entries are 0 to {length - 1}",
            )
        return index

    def index(self, node: Node, layers: Any) -> Any:
        """An entry of a value that is already evaluated."""
        owner, position = node.children
        self.check(Kind("a list", lambda value: isinstance(value, nn.ModuleList)), owner, layers)
        return layers[self.entry(node, owner, len(layers), position)]

    @abstractmethod
    def _call(self, node: Node, callee: Node, *arguments: Node) -> Any: ...

    def _number(self, node: Node, text: Token) -> int | float:
        return read_number(text)

    def _string(self, node: Node, text: Token) -> str:
        return read_string(text, self.source.locate(text))

    def _name(self, node: Node, name: Token) -> Any:
        if name in self.scope:
            return self.scope[name]
        if name in LITERALS:
            return LITERALS[name]
        raise self.unknown(name, [*self.scope, *LITERALS])

    def _member(self, node: Node, owner: Node, name: Token) -> Any:
        layer = self.expect(Kind("a layer", lambda value: isinstance(value, nn.Module)), owner)
        members = members_of(layer)
        if name not in members:
            raise self.source.error(
                f"{self.source.quote(owner)} has no `{name}`",
                name,
                help=suggest(name, members, "it has"),
            )
        return members[name]

    def _index(self, node: Node, owner: Node, position: Node) -> Any:
        return self.index(node, self.evaluate(owner))

    def _binary(self, node: Node, left: Node, sign: Token, right: Node) -> Any:
        return self.arithmetic(node, self.evaluate(left), self.evaluate(right))

    def _negate(self, node: Node, sign: Token, operand: Node) -> Any:
        return -self.expect(NUMBER, operand)

    def _invert(self, node: Node, operand: Node) -> bool:
        return not self.expect(FLAG, operand)

    def _logical(self, node: Node, left: Node, word: Token, right: Node) -> bool:
        value = self.expect(FLAG, left)
        return value if value == (word == "or") else self.expect(FLAG, right)

    def _conditional(self, node: Node, then: Node, condition: Node, otherwise: Node) -> Any:
        return self.evaluate(then if self.expect(FLAG, condition) else otherwise)


def members_of(layer: nn.Module) -> dict[str, Any]:
    """A layer's own parameters and sub-layers, those with two names under both."""
    members = {**layer._parameters, **layer._modules}
    return {name: member for name, member in members.items() if member is not None}
