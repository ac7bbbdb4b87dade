"""Reads a DeepSpeed config, which is Hjson, into dotted keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hjson

from shardwright.compiler.config.nodes import shown
from shardwright.compiler.importers.text import place_of
from shardwright.compiler.importers.translation import Open
from shardwright.ir.diagnostics import Location, UserError

MAX_DEPTH = 32
AUTO = Open('"auto"')


class _Section(list[tuple[str, Any]]):
    """An object's pairs, repeated keys included."""


def read_keys(text: str, path: Path) -> dict[str, Any]:
    whole = Location(shown(path))
    try:
        # The line break ends a comment, and the parser never returns from an open `/*`.
        root = hjson.loads(text + "\n# */\n", object_pairs_hook=_Section)
    except hjson.HjsonDecodeError as error:
        help = "close each quote and bracket, and put a comma between values on one line"
        help = "remove the ``` lines around the config" if "```" in text else help
        at = place_of(text, path, error.pos)
        raise UserError(f"invalid JSON: {error.msg.replace(' %r', '')}", at=at, help=help) from None
    except RecursionError:
        raise _too_deep(whole) from None
    except (ValueError, OverflowError, IndexError):
        raise UserError("invalid JSON: a value is too large or cut short", at=whole) from None
    if not isinstance(root, _Section) or not root:
        help = 'it holds keys such as {"train_batch_size": 32}'
        raise UserError("the file is not a DeepSpeed config", at=whole, help=help)

    values: dict[str, Any] = {}
    for name, value in _leaves(root, "", text, path, 0):
        values[name] = AUTO if isinstance(value, str) and value.strip().lower() == "auto" else value
    return values


def locate(text: str, path: Path, name: str) -> Location:
    """The parser keeps no places, so this looks for each part of the name after the one before."""
    position = 0
    for part in name.split("."):
        key = re.compile(rf"""(?<![\w.]){re.escape(part)}["']?\s*:""").search(text, position)
        if not key:
            return Location(shown(path))
        position = key.start()
    return place_of(text, path, position)


def _leaves(
    section: _Section, prefix: str, text: str, path: Path, depth: int
) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise _too_deep(Location(shown(path)))
    seen = set()
    for key, value in section:
        name = prefix + (repr(key) if "." in key else key)  # DeepSpeed reads no dotted keys.
        if key in seen:
            raise UserError(f"`{name}` is set twice", at=locate(text, path, name), help="keep one")
        seen.add(key)
        if isinstance(value, _Section) and value:
            yield from _leaves(value, f"{name}.", text, path, depth + 1)
        else:
            yield name, None if isinstance(value, _Section) else value


def _too_deep(at: Location) -> UserError:
    return UserError(f"the file is nested more than {MAX_DEPTH} levels deep", at=at)
