"""What the two tables of spellings share."""

from collections.abc import Callable
from typing import Any

from shardwright.backends.pytorch.source import Expr, call

Spelling = Callable[..., Expr]
"""Takes the operator, then its arguments with each value as an expression."""


def given(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Without the Nones at their end."""
    return given(args[:-1]) if args and args[-1] is None else args


def function(name: str) -> Spelling:
    return lambda op, /, *args, **kwargs: call(name, *given(args), **kwargs)
