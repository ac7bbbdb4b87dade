"""Settings as a tree in which every value remembers where it was written."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardwright.ir.diagnostics import Location, UserError

Source = Literal["default", "file", "command line"]

MISSING = "???"
"""Hydra's mark for a value that a later file or the command line must supply."""


@dataclass(frozen=True)
class Origin:
    source: Source
    folder: Path
    """Where relative paths start."""
    at: Location | None = None
    """The value's place; for a mapping or a list, the place of its key."""
    key_at: Location | None = None


@dataclass(frozen=True)
class Node:
    value: Any
    """A dict of nodes, a list of nodes, or a scalar."""
    origin: Origin
    text: str | None = None
    """A scalar as it was typed: `out: 1.10` names a folder, not the number 1.1."""

    @classmethod
    def of(cls, data: Any, origin: Origin) -> "Node":
        if isinstance(data, Mapping):
            return cls({name: cls.of(item, origin) for name, item in data.items()}, origin)
        if isinstance(data, list | tuple):
            return cls([cls.of(item, origin) for item in data], origin)
        return cls(os.fspath(data) if isinstance(data, os.PathLike) else data, origin)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, dict)

    def plain(self) -> Any:
        if self.is_mapping:
            return {name: child.plain() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def children(self) -> Iterator[tuple[Any, "Node"]]:
        if self.is_mapping:
            yield from self.value.items()
        elif isinstance(self.value, list):
            yield from enumerate(self.value)

    def find(self, key: str) -> "Node | None":
        """The node under a dotted key, such as `optimizer.groups.0.match`."""
        first, _, rest = key.partition(".")
        child = next((node for name, node in self.children() if str(name) == first), None)
        return child.find(rest) if child and rest else child

    def is_set(self) -> bool:
        """Whether the user wrote this value, or any value below it."""
        if self.is_mapping and self.value:
            return any(child.is_set() for child in self.value.values())
        return self.origin.source != "default"

    def merged(self, other: "Node") -> "Node":
        """Hydra's merge: mappings combine key by key, and anything else is replaced."""
        if other.value == MISSING and self.is_set():
            return self
        if self.is_mapping and other.value is None and (other.text == "" or not self.is_set()):
            return self  # a heading with nothing under it
        if not (self.is_mapping and other.is_mapping):
            return other
        children = dict(self.value)
        for name, child in other.value.items():
            children[name] = children[name].merged(child) if name in children else child
        return Node(children, other.origin)

    def replaced(self, key: str, new: "Node | None") -> "Node":
        """A copy with `new` under the dotted key, or with nothing there."""
        first, _, rest = key.partition(".")
        children = dict(self.children())
        name = next((name for name in children if str(name) == first), first)
        if rest:
            parent = children.get(name) or Node({}, (new or self).origin)
            new = parent.replaced(rest, new)
        if new is None:
            children.pop(name, None)
        else:
            children[name] = new
        if isinstance(self.value, list):
            return dataclasses.replace(self, value=list(children.values()))
        return Node(children, self.origin if self.is_mapping or new is None else new.origin)

    def credited_to(self, source: Source) -> "Node":
        """The same values, counted as coming from `source`. A default has no place."""
        value = self.value
        if isinstance(value, dict | list):
            children = {name: child.credited_to(source) for name, child in self.children()}
            value = children if self.is_mapping else list(children.values())
        origin = dataclasses.replace(self.origin, source=source)
        return Node(
            value, Origin(source, origin.folder) if source == "default" else origin, self.text
        )

    def nested(self, key: str) -> "Node":
        """A tree that holds this node alone, under the dotted key."""
        return Node({}, self.origin).replaced(key, self) if key else self

    def error(
        self, message: str, key: str, *, note: str | None = None, help: str | None = None
    ) -> UserError:
        return UserError(message, at=self.origin.at, key=key, note=note, help=help)


def join(prefix: str, name: Any) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def absolute(text: str | Path, folder: Path) -> Path:
    """The path that `text` names when read from `folder`. Links keep their own names."""
    path = folder / os.path.expanduser(text)
    # Only the file system knows where `..` leads from a linked folder.
    return Path(os.path.realpath(path)) if ".." in path.parts else path


def shown(path: Path) -> str:
    """A path for messages: relative if it lies below the working directory."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
