"""Questions about the schema: which keys exist, and with what type and default."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

from shardwright.compiler.config.schema import Config, PathKind

_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def field_types(section: Any) -> dict[str, Any]:
    return get_type_hints(section, include_extras=True)


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in field_types(section).items():
        if dataclasses.is_dataclass(hint):
            yield from _leaves(hint, f"{prefix}{name}.")
        else:
            yield prefix + name, hint


KEY_TYPES = dict(_leaves(Config))
"""Every dotted key that holds a setting, as opposed to a section of them."""

SECTIONS = tuple(name for name in field_types(Config) if name not in KEY_TYPES)


def value_of(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def default_of(key: str) -> Any:
    return value_of(Config(), key)


def holds_path(key: str) -> bool:
    def mentions_path(hint: Any) -> bool:
        return isinstance(hint, PathKind) or any(map(mentions_path, get_args(hint)))

    return mentions_path(KEY_TYPES.get(key))


def spell(value: Any) -> str:
    """A value as a user would write it, for messages."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def fold(word: str) -> str:
    """What the spellings of one choice have in common: `BF16` and `bfloat16` give `bf16`."""
    return _SPELLINGS.get(word.lower(), word.lower())


def either(choices: Any) -> str:
    *others, last = map(spell, choices)
    return f"{', '.join(others)} or {last}" if others else last
