"""settings.json, and the `key=value` arguments that change it at launch."""

import difflib
import json
import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UsageError
from .modes import USED_ONLY_BY, moment_kinds
from .schedule import DECAYS
from .tokens import is_token_file

Settings = dict[str, Any]


class _Kind(NamedTuple):
    """The values that a setting takes."""

    description: str
    accepts: Callable[[Any], bool]


def _whole(least: int) -> _Kind:
    return _Kind(f"a whole number from {least}", lambda v: type(v) is int and v >= least)


def _number(bounds: str, test: Callable[[float], bool]) -> _Kind:
    return _Kind(
        f"a number {bounds}", lambda v: type(v) in (int, float) and math.isfinite(v) and test(v)
    )


def _choice(*names: str) -> _Kind:
    return _Kind("one of " + ", ".join(names), lambda v: v in names)


def _optional(kind: _Kind) -> _Kind:
    return _Kind(f"{kind.description}, or null", lambda v: v is None or kind.accepts(v))


def _is_list(value: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(accepts, value))


def _is_group(group: Any) -> bool:
    fields = {"match": _TEXT, "lr_scale": _NON_NEGATIVE, "weight_decay": _optional(_NON_NEGATIVE)}
    return (
        isinstance(group, dict)
        and "match" in group
        and all(key in fields and fields[key].accepts(value) for key, value in group.items())
    )


_POSITIVE = _number("above 0", lambda v: v > 0)
_NON_NEGATIVE = _number("from 0", lambda v: v >= 0)
_BELOW_ONE = _number("from 0 and below 1", lambda v: 0 <= v < 1)
_TEXT = _Kind("a path", lambda v: isinstance(v, str) and v != "")

LAUNCH_SETTINGS = {
    # These leave the graph as it is. All others are compiled into the program.
    "model.weights": _optional(_TEXT),
    "memory.offload.path": _TEXT,
    "train.steps": _whole(1),
    "train.epochs": _optional(_POSITIVE),
    "train.grad_clip": _optional(_POSITIVE),
    "train.on_nonfinite": _choice("skip", "stop"),
    "train.seed": _Kind("a whole number from 0", lambda v: type(v) is int and 0 <= v < 2**63),
    "optimizer.name": _choice("adamw", "adam", "sgd"),
    "optimizer.lr": _NON_NEGATIVE,
    "optimizer.betas": _Kind(
        "two numbers from 0 and below 1, such as [0.9,0.95]",
        lambda v: _is_list(v, _BELOW_ONE.accepts) and len(v) == 2,
    ),
    "optimizer.eps": _POSITIVE,
    "optimizer.momentum": _BELOW_ONE,
    "optimizer.weight_decay": _NON_NEGATIVE,
    "optimizer.schedule": _choice(*DECAYS),
    "optimizer.warmup_steps": _whole(0),
    "optimizer.warmup_ratio": _optional(_number("from 0 to 1", lambda v: 0 <= v <= 1)),
    "optimizer.decay_steps": _optional(_whole(1)),
    "optimizer.min_lr": _NON_NEGATIVE,
    "optimizer.groups": _Kind(
        "a list such as [{match:*.embed*,lr_scale:0.1,weight_decay:0}]",
        lambda v: _is_list(v, _is_group),
    ),
    "data.path": _Kind(
        "a token file, or a list of them",
        lambda v: _TEXT.accepts(v) or (v != [] and _is_list(v, _TEXT.accepts)),
    ),
    "data.shuffle": _Kind("true or false", lambda v: isinstance(v, bool)),
    "checkpoint.every": _optional(_whole(1)),
    "checkpoint.keep": _whole(1),
}

_REPLACES = {"train.steps": "epochs", "optimizer.warmup_steps": "warmup_ratio"}
"""Settings with a sibling that would otherwise take their place."""

_OPEN_ENDED = ("model.args.", "model.config.", "model.module.")
_SCALAR = re.compile(r""" "(?:[^"\\]|\\.)*" | '[^']*' | [^\[\]{},:\s][^\[\]{},:]* """, re.VERBOSE)


def read_settings(program: Path, overrides: Sequence[str] = ()) -> Settings:
    settings: Settings = json.loads((program / "settings.json").read_text(encoding="utf-8"))
    settings["compile_command"] += " " + shlex.quote(f"out={_quoted(str(program))}")
    compiled = dict(settings["optimizer"])
    for override in overrides:
        _apply(settings, override)
    _check_optimizer(settings["optimizer"], compiled)
    memory = settings["memory"]
    is_planned = memory["budget"] or memory["host_budget"] or memory["recompute"] == "auto"
    if is_planned and len(moment_kinds(settings["optimizer"])) > len(moment_kinds(compiled)):
        cause = next(o for o in overrides if re.match(r"\+*optimizer\.(name|momentum)=", o))
        raise _needs_compiling(settings, cause, "this optimizer needs more memory than was planned")
    return settings


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The user's settings by their dotted keys, without what the compiler added."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + name
        if key not in ("compile_command", "data.prepared"):
            flat |= flatten(value, f"{key}.") if isinstance(value, dict) and value else {key: value}
    return flat


def _apply(settings: Settings, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UsageError(
            f"`{override}` is neither a flag nor key=value",
            at="the command line",
            help="change a setting like this: optimizer.lr=1e-4",
        )
    key, value = key.lstrip("+"), _parse(text)
    known = flatten(settings)
    if key in known and value == known[key] and key not in _REPLACES:
        return
    if key not in LAUNCH_SETTINGS:
        if key.startswith(_OPEN_ENDED) or any(f"{name}.".startswith(f"{key}.") for name in known):
            raise _needs_compiling(settings, override, f"`{key}` is compiled into the program")
        nearest = difflib.get_close_matches(key, known, n=1)
        nearest = [name for name in LAUNCH_SETTINGS if name.endswith(f".{key}")] or nearest
        raise UsageError(
            f"`{key}` is not a setting",
            at=override,
            help=f"did you mean `{nearest[0]}`?" if nearest else "settings.json lists them",
        )
    if not LAUNCH_SETTINGS[key].accepts(value):
        raise UsageError(
            f"`{key}` must be {LAUNCH_SETTINGS[key].description}, not `{text}`", at=override
        )

    if key == "data.path":
        paths = [_absolute(path) for path in ([value] if isinstance(value, str) else value)]
        if not all(is_token_file(Path(path)) for path in paths):
            raise _needs_compiling(settings, override, "text is tokenised by the compiler")
        settings["data"]["prepared"]["files"] = paths
        value = paths[0] if isinstance(value, str) else paths
    elif key == "memory.offload.path" and known[key] is None:
        raise _needs_compiling(settings, override, "this program offloads nothing to disk")
    elif key in ("model.weights", "memory.offload.path") and value is not None:
        value = _absolute(value)
    *parents, name = key.split(".")
    section = reduce(getitem, parents, settings)
    section[name] = value
    if key in _REPLACES:
        section[_REPLACES[key]] = None


def _check_optimizer(options: Mapping[str, Any], compiled: Mapping[str, Any]) -> None:
    for name, (other, users) in USED_ONLY_BY.items():
        if options[name] and options[name] != compiled[name] and options[other] not in users:
            raise UsageError(
                f"`optimizer.{name}` has no effect with optimizer.{other}={options[other]}",
                at="the command line",
                help=f"leave it out, or set optimizer.{other} to " + " or ".join(users),
            )
    if options["min_lr"] > options["lr"]:
        raise UsageError(
            f"`optimizer.min_lr` ({options['min_lr']}) is above `optimizer.lr` ({options['lr']})",
            at="the command line",
            help="lower optimizer.min_lr",
        )


def _needs_compiling(settings: Settings, override: str, reason: str) -> UsageError:
    return UsageError(
        reason, at=override, help=f"run `{settings['compile_command']} {shlex.quote(override)}`"
    )


def _quoted(text: str) -> str:
    """A string as a Hydra override takes it."""
    return text if re.fullmatch(r"[\w/.+-]+", text) else "'" + text.replace("'", "\\'") + "'"


def _parse(text: str) -> Any:
    """A value as `compile` takes it: like JSON, but strings need no quotes."""
    if not text.startswith(("[", "{")):
        return _parse_scalar(text)
    try:
        return json.loads(_SCALAR.sub(lambda word: json.dumps(_parse_scalar(word[0])), text))
    except json.JSONDecodeError:
        return text


def _parse_scalar(text: str) -> Any:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return {"null": None, "true": True, "false": False}.get(text.lower(), text)


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
