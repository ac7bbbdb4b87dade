"""settings.json, and the `key=value` arguments that change it at launch."""

import difflib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from .checkpoint.settings import CHECKPOINT_SETTINGS
from .data.settings import DATA_SETTINGS
from .errors import UsageError
from .eval_settings import EVAL_SETTINGS
from .faults.settings import FAULT_SETTINGS
from .kinds import (
    PATH,
    POSITIVE,
    REPLACES,
    Kind,
    NeedsCompiling,
    Settings,
    absolute,
    is_whole_float,
    optional,
    whole,
)
from .modes import moment_kinds
from .monitor.settings import MONITOR_SETTINGS
from .optimizer_settings import OPTIMIZER_SETTINGS, check_optimizer


def _adopt_offload_folder(settings: Settings, path: str) -> str:
    if settings["memory"]["offload"]["path"] is None:
        raise NeedsCompiling("this program offloads nothing to disk")
    return absolute(path)


LAUNCH_SETTINGS = {
    # These leave the graph as it is. All others are compiled into the program.
    "model.weights": optional(PATH),
    "memory.offload.path": PATH._replace(adopt=_adopt_offload_folder),
    "train.steps": whole(1),
    "train.epochs": optional(POSITIVE),
    "train.grad_clip": optional(POSITIVE),
    "train.seed": Kind("a whole number from 0", lambda v: type(v) is int and 0 <= v < 2**63),
    **OPTIMIZER_SETTINGS,
    **DATA_SETTINGS,
    **EVAL_SETTINGS,
    **CHECKPOINT_SETTINGS,
    **MONITOR_SETTINGS,
    **FAULT_SETTINGS,
}

_OPEN_ENDED = ("model.args.", "model.config.", "model.module.")
_ARGUMENT = re.compile(r"(data|eval)\.dataset\.(?!_target_$)(.*)")
_SCALAR = re.compile(
    r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' | [^\[\]{},:\s][^\[\]{},:]* """, re.VERBOSE
)


def read_settings(program: Path, overrides: Sequence[str] = ()) -> Settings:
    settings: Settings = json.loads((program / "settings.json").read_text(encoding="utf-8"))
    settings["compile_command"] += " " + shlex.quote(f"out={_quoted(str(program))}")
    compiled = dict(settings["optimizer"])
    for override in overrides:
        _apply(settings, override)
    check_optimizer(settings["optimizer"], compiled)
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
    key, text, known = key.lstrip("+"), text.strip(), flatten(settings)
    readings = _readings(text)
    if key in LAUNCH_SETTINGS:
        readings = [value for value in readings if LAUNCH_SETTINGS[key].accepts(value)][:1]
    rival = known.get(f"{key.rpartition('.')[0]}.{REPLACES.get(key)}")
    if key in known and known[key] in readings and (rival is None or known[key] is None):
        return
    if (argument := _ARGUMENT.match(key)) and settings[argument[1]]["dataset"]:
        names = argument[2].split(".")
        arguments = "".join(f"{{{name}:" for name in names) + text + "}" * len(names)
        raise UsageError(
            "at launch, a dataset's arguments are given as one mapping",
            at=override,
            help=f"write {shlex.quote(f'{argument[1]}.dataset={arguments}')}",
        )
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
    if not readings:
        raise UsageError(
            f"`{key}` must be {LAUNCH_SETTINGS[key].description}, not `{text}`", at=override
        )

    try:
        value = LAUNCH_SETTINGS[key].adopt(settings, readings[0])
    except NeedsCompiling as reason:
        raise _needs_compiling(settings, override, str(reason)) from None
    *parents, name = key.split(".")
    section = reduce(getitem, parents, settings)
    section[name] = value
    if key in REPLACES:
        section[REPLACES[key]] = None


def _needs_compiling(settings: Settings, override: str, reason: str) -> UsageError:
    return UsageError(
        reason, at=override, help=f"run `{settings['compile_command']} {shlex.quote(override)}`"
    )


def _quoted(text: str) -> str:
    """A string as a Hydra override takes it."""
    return text if re.fullmatch(r"[\w/.+-]+", text) else "'" + text.replace("'", "\\'") + "'"


def _readings(text: str) -> list[Any]:
    """What may be meant, likeliest first: `1e3` can be a count or a folder, and `AdamW` a name."""
    value = _parse(text)
    if isinstance(value, str):
        return [value, value.lower()]
    if type(value) in (int, float):
        return [value, *([int(value)] if is_whole_float(value) else []), text]
    return [value]


def _parse(text: str) -> Any:
    """A value as `compile` takes it: like JSON, but strings need no quotes."""
    if not text.startswith(("[", "{")):
        return _parse_scalar(text)
    try:
        return json.loads(_SCALAR.sub(lambda word: json.dumps(_parse_scalar(word[0])), text))
    except (json.JSONDecodeError, RecursionError):
        return text


def _parse_scalar(text: str) -> Any:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return {"null": None, "true": True, "false": False}.get(text.lower(), text)
