"""The data settings that can be changed at launch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import UsageError
from ..kinds import (
    PATH,
    POSITIVE,
    SWITCH,
    Kind,
    NeedsCompiling,
    Settings,
    absolute,
    is_list,
    optional,
    whole,
)
from .formats import find_files, is_token_file


def _absolute(value: str | list[str]) -> str | list[str]:
    return absolute(value) if isinstance(value, str) else [absolute(path) for path in value]


def _token_files(value: str | Sequence[str]) -> list[list[str]]:
    """The files of each item."""
    groups = [find_files(absolute(name)) for name in ([value] if isinstance(value, str) else value)]
    if not all(is_token_file(path) for group in groups for path in group):
        raise NeedsCompiling("text is tokenised by the compiler")
    return [list(map(str, group)) for group in groups]


def _adopt_files(settings: Settings, value: Any) -> Any:
    if settings["data"]["dataset"]:
        raise NeedsCompiling("this program reads data.dataset")
    groups, prepared = _token_files(value), settings["data"]["prepared"]
    prepared["files"] = [name for group in groups for name in group]
    prepared["groups"] = list(map(len, groups))
    return _absolute(value)


def _adopt_weights(settings: Settings, weights: list[float]) -> list[float]:
    if settings["data"]["dataset"]:
        raise UsageError(
            "`data.weights` has no effect with `data.dataset`",
            at="the command line",
            help="leave it out: it blends the items of data.path",
        )
    return weights


def _adopt_held_out(settings: Settings, value: Any) -> Any:
    if settings["eval"].get("dataset") or "sample" in settings["data"]["prepared"]:
        raise NeedsCompiling("this program evaluates on a Dataset")
    if value is None or (settings["eval"]["path"] is None and settings["eval"]["fraction"] is None):
        raise NeedsCompiling("whether it evaluates is compiled into the program")
    names = [name for group in _token_files(value) for name in group]
    settings["data"]["prepared"]["held_out"] = names
    return _absolute(value)


def _adopt_arguments(section: str, settings: Settings, arguments: Any) -> dict[str, Any]:
    compiled = settings[section]["dataset"]
    if not compiled or arguments.get("_target_", compiled["_target_"]) != compiled["_target_"]:
        raise NeedsCompiling("the compiler copies a dataset's code into the program")
    return compiled | arguments


def _adopt_end_of_text(settings: Settings, token: int) -> int:
    if not settings["data"]["mask_documents"]:
        raise NeedsCompiling("data.end_of_text is used only with data.mask_documents=true")
    return token


_FILES = Kind(
    "a token file, or a list of them",
    lambda v: PATH.accepts(v) or (v != [] and is_list(v, PATH.accepts)),
)
_ARGUMENTS = Kind("arguments such as {path:FILE}", lambda v: isinstance(v, dict))

DATA_SETTINGS = {
    "data.path": _FILES._replace(adopt=_adopt_files),
    "data.weights": optional(
        Kind("a list of numbers above 0", lambda v: is_list(v, POSITIVE.accepts), _adopt_weights)
    ),
    "data.dataset": optional(_ARGUMENTS._replace(adopt=partial(_adopt_arguments, "data"))),
    "eval.dataset": optional(_ARGUMENTS._replace(adopt=partial(_adopt_arguments, "eval"))),
    "data.shuffle": SWITCH,
    "data.end_of_text": optional(whole(0)._replace(adopt=_adopt_end_of_text)),
    "eval.path": optional(_FILES)._replace(adopt=_adopt_held_out),
}
