"""What the parts of the Megatron-LM importer share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.compiler.importers.translation import (
    REQUIRED,
    Kind,
    Translation,
    Verdict,
    word,
)


def spelled(source: Translation, *names: str) -> str:
    """Of a flag's present and earlier names, the one that the script uses."""
    return next((name for name in names if name in source), names[0])


def copy(source: Translation, name: str, key: str, kind: Kind, default: Any = None) -> Any:
    """A flag whose value is unknown must be given by an override: no default stands in for it."""
    return source.copy(name, key, kind, default, if_open=REQUIRED)


def choose(
    source: Translation, name: str, key: str, choices: Mapping[str, Any], default: str
) -> Any:
    if source.get(name, word, default) not in choices:
        source.refuse(name, f"`{source.values[name]}` has no counterpart", instead=key)
        return None
    return copy(source, name, key, lambda value: choices[word(value)], choices[default])


def is_on(source: Translation, name: str) -> bool:
    """For a flag that takes no value."""
    value = source.values.get(name)
    if source.is_open(name):
        source.record(
            Verdict.OPEN,
            f"after {name}",
            f"{source.values[name].reason}; any flags in it are missing",
        )
        source.values[name] = True
    elif value not in (None, True):
        raise source.error(f"`{name}` takes no value, but is followed by `{value}`", name)
    return name in source


def path_of(name: str, script_folder: Path) -> str:
    """A relative path starts where the script is run: here, unless only its own folder has it."""
    here, beside = (folder / os.path.expanduser(name) for folder in (Path.cwd(), script_folder))

    def exists(path: Path) -> bool:
        return os.path.exists(path) or os.path.exists(f"{path}.idx")

    return str(beside if exists(beside) and not exists(here) else here)
