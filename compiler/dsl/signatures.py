"""Matches the arguments of a call to the parameters of what is called."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from torch import Tensor

from shardwright.compiler.dsl.syntax import suggest
from shardwright.compiler.dsl.values import TENSOR, Kind, describe
from shardwright.ir.diagnostics import Location, UserError


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: str | None = None
    """The default as the user would write it; None if the argument is required."""
    variadic: bool = False

    def __str__(self) -> str:
        if self.variadic:
            return f"{self.name}..."
        return self.name if self.default is None else f"{self.name}={self.default}"


@dataclass(frozen=True)
class Argument:
    keyword: str | None
    value: Any
    at: Location


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: Sequence[Parameter]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"

    def read(self, arguments: Sequence[Argument]) -> list[Argument]:
        """The arguments with their values as the parameters take them."""
        return [
            replace(each, value=self._parameter_for(each, position).kind.read(each.value))
            for position, each in enumerate(arguments)
        ]

    def bind(self, arguments: Sequence[Argument], call: Location) -> dict[str, Any]:
        """The given arguments by name, checked. A variadic parameter's make a list."""
        bound: dict[str, Any] = {}
        for position, argument in enumerate(arguments):
            if position and arguments[position - 1].keyword and not argument.keyword:
                raise self._error("an argument without a name follows a named one", argument.at)
            parameter = self._parameter_for(argument, position)
            if not parameter.kind.admits(argument.value):
                raise self._error(
                    f"`{parameter.name}` of `{self.name}` must be {parameter.kind.description}, "
                    f"but is {describe(argument.value)}",
                    argument.at,
                )
            if parameter.variadic:
                bound.setdefault(parameter.name, []).append(argument.value)
            elif parameter.name in bound:
                raise self._error(f"`{parameter.name}` is given twice", argument.at)
            else:
                bound[parameter.name] = argument.value
        for parameter in self.parameters:
            if parameter.default is None and parameter.name not in bound:
                raise self._error(f"`{self.name}` needs `{parameter.name}`", call)
        return bound

    def _parameter_for(self, argument: Argument, position: int) -> Parameter:
        if argument.keyword is None:
            for index, parameter in enumerate(self.parameters):
                if index == position or parameter.variadic:
                    return parameter
            raise self._error(f"too many arguments for `{self.name}`", argument.at)
        named = {each.name: each for each in self.parameters if not each.variadic}
        if argument.keyword not in named:
            raise UserError(
                f"`{self.name}` has no argument `{argument.keyword}`",
                at=argument.at,
                help=suggest(argument.keyword, named, "its arguments are"),
            )
        return named[argument.keyword]

    def _error(self, message: str, at: Location) -> UserError:
        return UserError(message, at=at, help=f"call it as {self}")


@functools.cache
def signature_of(name: str, function: Callable[..., Any]) -> Signature:
    """The signature that a layer's or function's annotations declare."""
    return Signature(
        name,
        [
            Parameter(
                each.name,
                TENSOR if each.annotation is Tensor else get_args(each.annotation)[1],
                default=None if each.default is each.empty else describe(each.default),
                variadic=each.kind is each.VAR_POSITIONAL,
            )
            for each in inspect.signature(function).parameters.values()
            if each.name != "training"  # supplied by the module that makes the call
        ],
    )
