"""Turns nodes into the schema's dataclasses, checking names, types, ranges and paths."""

import dataclasses
import math
import operator
import os
import types
from contextlib import suppress
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from shardwright.compiler.config.keys import KEY_TYPES, SECTIONS, either, field_types, fold, spell
from shardwright.compiler.config.nodes import Node, absolute, join, shown
from shardwright.compiler.config.schema import Bytes, Config, PathKind, Range
from shardwright.compiler.config.sizes import SizeError, parse_size
from shardwright.ir.diagnostics import Location, UserError, nearest

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
}
# Words whose nearest spelling would be the wrong choice, or none.
_SYNONYMS = {"gpu": "cuda", "host": "cpu", "disk": "nvme", "half": "fp16"}
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def to_config(tree: Node) -> Config:
    return _convert(tree, Config, "")


def unknown_key(key: str, at: Location | None, names: Any = ()) -> UserError:
    """Suggests the nearest key: a misplaced one, a misspelt sibling, or any that looks alike."""
    section, _, name = key.rpartition(".")
    known = [*SECTIONS, *KEY_TYPES]
    siblings = [k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == section]
    siblings = list(names) or siblings
    misplaced = [k for k in known if k.rpartition(".")[2] == name]
    if match := nearest(name, siblings):
        help = f"did you mean `{join(section, match)}`?"
    elif len(misplaced) == 1 or (misplaced and siblings):
        help = f"did you mean `{misplaced[0]}`?"
    elif not siblings and (match := nearest(key, known)):
        help = f"did you mean `{match}`?"
    else:
        help = f"choose from {either(list(siblings or SECTIONS))}"
    return UserError(f"unknown key `{key}`", at=at, help=help)


def _convert(node: Node, hint: Any, key: str) -> Any:
    nullable = False
    if get_origin(hint) in (Union, types.UnionType):
        options = [option for option in get_args(hint) if option is not types.NoneType]
        nullable = types.NoneType in get_args(hint)
        if nullable and node.value is None:
            return None
        hint = options[-1] if isinstance(node.value, list) else options[0]
    hint, *rules = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    kind = get_origin(hint) or hint

    if dataclasses.is_dataclass(kind):
        return _section(node, kind, key)
    if kind is Literal:
        return _choice(node, get_args(hint), key)
    if kind in (list, tuple):
        return _sequence(node, hint, key)
    if any(isinstance(rule, Bytes) for rule in rules):
        return _size(node, key)
    value = _scalar(node, kind)
    if value is None:
        raise _wrong_type(node, _NOUNS[kind], key, nullable)
    for rule in rules:
        if isinstance(rule, Range):
            _check_range(node, value, rule, key, nullable)
        elif node.origin.source != "default":
            value = _path(node, value, rule, key)
    return value


def _section(node: Node, section: Any, key: str) -> Any:
    if not node.is_mapping:
        help = None
        if isinstance(node.value, str) and ":" in node.value:
            help = "put a space after each colon"
        elif key in SECTIONS:
            first = next(iter(field_types(section)))
            help = f"write `{key}: {{{first}: ...}}`, or choose a file under `defaults:`"
        else:
            help = f"give it keys, such as `{join(key, next(iter(field_types(section))))}`"
        raise node.error(f"`{key}` must be a mapping, not {_found(node)}", key, help=help)
    hints = field_types(section)
    for name, child in node.children():
        if name not in hints:
            error = unknown_key(join(key, name), child.origin.key_at, hints)
            if join(key, name) in KEY_TYPES:
                outer, _, inner = name.partition(".")
                error.help = f"in a file, keys are nested: `{outer}: {{{inner}: ...}}`"
            raise error
    for field in dataclasses.fields(section):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in node.value:
            raise node.error(f"`{key}` has no `{field.name}`", key, help="add it")
    return section(
        **{name: _convert(child, hints[name], join(key, name)) for name, child in node.children()}
    )


def _choice(node: Node, choices: tuple[Any, ...], key: str) -> Any:
    value = _scalar(node, type(choices[0]))
    if isinstance(value, str):
        value = {fold(choice): choice for choice in choices}.get(fold(value), value)
    if value not in choices:
        word = spell(node.plain()).lower()
        match = _SYNONYMS[word] if _SYNONYMS.get(word) in choices else None
        match = match or nearest(word, map(str, choices))
        help = f"did you mean `{match}`?" if match else None
        raise node.error(f"`{key}` must be {either(choices)}, not {_found(node)}", key, help=help)
    return value


def _sequence(node: Node, hint: Any, key: str) -> Any:
    kind, items = get_origin(hint), get_args(hint)
    if not isinstance(node.value, list):
        raise _wrong_type(node, "a list", key, nullable=False)
    if kind is tuple and len(node.value) != len(items):
        raise node.error(f"`{key}` must have {len(items)} items, not {len(node.value)}", key)
    return kind(_convert(child, items[0], join(key, index)) for index, child in node.children())


def _scalar(node: Node, kind: type) -> Any:
    """The node's value as `kind`, or None. Text counts, since the environment gives no other."""
    value = node.value
    if kind is dict:
        return node.plain() if node.is_mapping else None
    if value is None or isinstance(value, dict | list):
        return None
    if kind is str:
        return value if isinstance(value, str) else node.text or str(value)
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    number = _number(value)
    if number is None or (kind is int and number != int(number)):
        return None
    return kind(number)


def _number(value: Any) -> int | float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    with suppress(ValueError):
        return int(str(value))  # A float would round a large seed.
    return number


def _check_range(node: Node, value: float, bounds: Range, key: str, nullable: bool) -> None:
    limits = {name: limit for name, limit in vars(bounds).items() if limit is not None}
    if not all(_BOUNDS[name](value, limit) for name, limit in limits.items()):
        wanted = " and ".join(f"{name.replace('_', ' ')} {n}" for name, n in limits.items())
        help = "write null for no value" if nullable else None
        raise node.error(f"`{key}` must be {wanted}, not {_found(node)}", key, help=help)


def _size(node: Node, key: str) -> str:
    text = _scalar(node, str) or ""
    try:
        parse_size(text)
    except SizeError as error:
        message = f"`{key}` must be {error.wanted}, not {_found(node)}"
        raise node.error(message, key, help=error.help) from None
    return text


def _path(node: Node, text: str, kind: PathKind, key: str) -> str:
    if not text.strip() or "\0" in text:
        raise node.error(f"`{key}` must be a path, not {_found(node)}", key)
    path = absolute(text, node.origin.folder)
    if kind is PathKind.INPUT_OR_NAME:
        spelled_as_path = text.startswith((".", "~", "/")) or text.count("/") > 1
        # A folder that happens to be called gpt must not hide the shipped model.
        found = os.path.isfile(path) if key == "model.spec" else os.path.exists(path)
        if not (found or spelled_as_path or text.endswith(".sw")):
            return text
    if kind in (PathKind.OUTPUT, PathKind.PREFIX) or os.path.exists(path):
        return str(path)
    start = (
        "the file's folder" if node.origin.at and node.origin.at.line else "the working directory"
    )
    match = nearest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else None
    raise node.error(
        f"`{key}` names {shown(path)}, which does not exist",
        key,
        note=None if text.startswith(("/", "~")) else f"relative paths start from {start}",
        help=f"did you mean `{os.path.join(os.path.dirname(text), match)}`?" if match else None,
    )


def _wrong_type(node: Node, wanted: str, key: str, nullable: bool) -> UserError:
    help = None
    if nullable and str(node.value).lower() in ("none", "false", "off", ""):
        help = "write null for no value"
    elif node.value is None:
        help = "give it a value, or leave it out for the default"
    return node.error(f"`{key}` must be {wanted}, not {_found(node)}", key, help=help)


def _found(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return _NOUNS[type(node.value)]
    return f"`{node.text or spell(node.value)}`"
