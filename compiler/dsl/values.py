"""What an expression can stand for, and the kinds that arguments are checked against.

Numbers, flags, texts and layers are known once the model's arguments are, and stand for
themselves. Only tensors wait for `forward` to run.
"""

import ast
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from torch import Tensor, nn

from shardwright.backends.runtime.kinds import is_whole_float


@dataclass(frozen=True)
class Computed:
    """A tensor, or a group of `count` tensors, as the code that computes it."""

    code: ast.expr
    count: int | None = None
    is_positions: bool = False


@dataclass(frozen=True)
class Kind:
    description: str
    admits: Callable[[Any], bool]
    is_whole: bool = False

    def or_none(self) -> "Kind":
        return replace(self, admits=lambda value: value is None or self.admits(value))

    def read(self, value: Any) -> Any:
        """The value as this kind takes it: where a whole number is wanted, `1e3` is one."""
        return int(value) if self.is_whole and is_whole_float(value) else value


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, Computed) and value.count is None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


ANY = Kind("a value", lambda value: True)
CONSTANT = Kind(
    "a number, a flag or a text",
    lambda value: value is None or type(value) in (bool, str) or _is_number(value),
)
TENSOR = Kind("a tensor", _is_tensor)
PARAMETER = Kind("a parameter", lambda value: isinstance(value, nn.Parameter))
OPERAND = Kind("a number or a tensor", lambda value: _is_number(value) or _is_tensor(value))
FLAG = Kind("true or false", lambda value: type(value) is bool)
NUMBER = Kind("a number", _is_number)
POSITIVE = Kind("a number above 0", lambda value: _is_number(value) and value > 0)
PROBABILITY = Kind("at least 0 and below 1", lambda value: _is_number(value) and 0 <= value < 1)
INTEGER = Kind("a whole number", lambda value: type(value) is int, is_whole=True)
SIZE = Kind("a whole number above 0", lambda value: type(value) is int and value > 0, is_whole=True)

# Layers and functions state the kind of each argument by these annotations, or by `Tensor`.
Flag = Annotated[bool, FLAG]
Number = Annotated[float, NUMBER]
Positive = Annotated[float, POSITIVE]
Probability = Annotated[float, PROBABILITY]
Integer = Annotated[int, INTEGER]
Size = Annotated[int, SIZE]
OptionalNumber = Annotated[float | None, NUMBER.or_none()]
OptionalTensor = Annotated[Tensor | None, TENSOR.or_none()]
OptionalSize = Annotated[int | None, SIZE.or_none()]

LITERALS = {"true": True, "false": False, "none": None}


def describe(value: Any) -> str:
    """A value as an error message shows it."""
    if isinstance(value, nn.ModuleList):
        return f"a list of {len(value)} layers"
    if isinstance(value, nn.Module):
        return f"a layer ({type(value).__name__})"
    if isinstance(value, Computed):
        return "a tensor" if value.count is None else f"a group of {value.count} tensors"
    if isinstance(value, Tensor):
        return f"a parameter of shape {list(value.shape)}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
