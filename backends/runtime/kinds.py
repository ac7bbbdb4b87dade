"""The values that a setting takes at launch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Settings = dict[str, Any]

REPLACES = {
    "train.steps": "epochs",
    "optimizer.warmup_steps": "warmup_ratio",
    "optimizer.warmup_start_lr": "warmup_start_ratio",
    "optimizer.min_lr": "min_lr_ratio",
    "eval.path": "fraction",
}
"""Settings with a sibling that would otherwise take their place."""


class NeedsCompiling(Exception):
    """A valid value that this program cannot take. The message says why."""


class Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    adopt: Callable[[Settings, Any], Any] = lambda settings, value: value
    """Returns the value to store. May change what depends on it, or raise `NeedsCompiling`."""


def whole(least: int) -> Kind:
    return Kind(f"a whole number from {least}", lambda v: type(v) is int and v >= least)


def number(bounds: str, test: Callable[[float], bool]) -> Kind:
    return Kind(
        f"a number {bounds}", lambda v: type(v) in (int, float) and math.isfinite(v) and test(v)
    )


def choice(*names: str) -> Kind:
    return Kind("one of " + ", ".join(names), lambda v: v in names)


def optional(kind: Kind) -> Kind:
    return Kind(
        f"{kind.description}, or null",
        lambda v: v is None or kind.accepts(v),
        lambda settings, v: None if v is None else kind.adopt(settings, v),
    )


def is_list(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(accepts, value))


def is_whole_float(value: Any) -> bool:
    """Whether it is an integer that was written as `1e9`."""
    return type(value) is float and value.is_integer() and abs(value) < 2**63


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


POSITIVE = number("above 0", lambda v: v > 0)
NON_NEGATIVE = number("from 0", lambda v: v >= 0)
BELOW_ONE = number("from 0 and below 1", lambda v: 0 <= v < 1)
SWITCH = Kind("true or false", lambda v: isinstance(v, bool))
PATH = Kind("a path", lambda v: isinstance(v, str) and v != "", lambda _, path: absolute(path))
