"""A source's keys, our settings, and the account of how one became the other."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from shardwright.compiler.config.convert import to_config
from shardwright.compiler.config.keys import KEY_TYPES, holds_path, spell
from shardwright.compiler.config.nodes import Node, Origin
from shardwright.ir.diagnostics import Location, UserError, nearest

Kind = Callable[[Any], Any]
"""Converts a source's value, or raises a `ValueError` that says what it should be."""

Reasons = Mapping[str, str]
"""A reason, and the keys that it holds for, as shell patterns separated by spaces."""


class Verdict(enum.Enum):
    TRANSLATED = "Translated"
    DEFAULT = "Their defaults, and what follows from the source"
    NOT_NEEDED = "Not needed"
    OPEN = "Left open, for overrides to supply"
    UNSUPPORTED = "Unsupported"


@dataclass(frozen=True)
class Open:
    """A value that the source does not hold, such as "auto"."""

    reason: str


@dataclass(frozen=True)
class Formula:
    """A value that depends on another setting, and follows an override of it."""

    text: str

    def __str__(self) -> str:
        return f"${{{self.text}}}"


class Required(enum.Enum):
    """A setting without which the config must not compile."""

    VALUE = "???"

    def __str__(self) -> str:
        return self.value


REQUIRED = Required.VALUE
_MOST_SUGGESTIONS = 200


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number")


def whole(value: Any, least: int = 0) -> int:
    try:
        if (result := number(value)).is_integer() and result >= least:
            return int(value) if str(value).isdecimal() else int(result)
    except ValueError:
        pass
    raise ValueError(f"a whole number from {least}")


def count(value: Any) -> int:
    return whole(value, least=1)


def switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return str(value).lower() in ("true", "1")


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("one piece of text")
    return value


def word(value: Any) -> str:
    return text(value).strip().lower()


class Translation:
    """Each of the source's keys must be given a verdict. `finish` gives the last ones."""

    def __init__(
        self, tool: str, values: Mapping[str, Any], locate: Callable[[str], Location]
    ) -> None:
        self.tool, self.values, self._locate = tool, dict(values), locate
        self.settings: dict[str, Any] = {}
        self.rows: dict[Verdict, dict[str, list[str]]] = {verdict: {} for verdict in Verdict}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def is_open(self, name: str) -> bool:
        return isinstance(self.values.get(name), Open)

    def get(self, name: str, kind: Kind, default: Any = None) -> Any:
        """The source's value, or `default` if it has none or leaves it open."""
        if name not in self or self.is_open(name):
            return default
        try:
            return kind(self.values[name])
        except ValueError as wanted:
            raise self.error(
                f"`{name}` must be {wanted}, not `{spell(self.values[name])}`", name
            ) from None

    def copy(
        self, name: str, key: str, kind: Kind, default: Any = None, *, if_open: Any = None
    ) -> Any:
        """Sets `key` from `name`, or from their default. Returns the value, if it is known."""
        if self.is_open(name):
            self.leave(name, key, if_open)
            return None if if_open is REQUIRED else if_open
        value = self.get(name, kind, default)
        if value is REQUIRED:
            self.leave(name, key, REQUIRED)
            return None
        if value is not None:
            self.put(key, value, name)
        return value

    def put(self, key: str, value: Any, *names: str, note: str = "") -> None:
        """Sets `key`, on account of those of `names` that the source has."""
        present = [name for name in names if name in self and not self.is_open(name)]
        if key in KEY_TYPES and not holds_path(key) and not isinstance(value, Formula):
            try:
                to_config(Node.of(value, Origin("file", Path.cwd())).nested(key))
            except UserError as error:
                raise self.error(
                    f"`{names[0]}` cannot be translated: {error.message}", names[0]
                ) from None
        self.settings[key] = value
        detail = f"{key}={value if isinstance(value, Formula) else spell(value)}" + (
            f" ({note})" if note else ""
        )
        for name in present:
            self.record(Verdict.TRANSLATED, name, detail)
        if not present:
            self.record(Verdict.DEFAULT, names[0], detail)

    def leave(self, name: str, key: str, meanwhile: Any = None) -> None:
        value = self.values.get(name)
        reason = value.reason if isinstance(value, Open) else "not in the source"
        if meanwhile is not None:
            self.settings[key] = meanwhile
        until = "" if meanwhile in (None, REQUIRED) else f", or it is {spell(meanwhile)}"
        self.record(Verdict.OPEN, name, f"{reason}; set {key}{until}")

    def skip(self, reason: str, *names: str) -> None:
        for name in filter(self.__contains__, names):
            self.record(Verdict.NOT_NEEDED, name, reason)

    def refuse(self, name: str, reason: str, instead: str | None = None) -> None:
        """`instead` is a key that the user must then set, so that nothing falls back unseen."""
        if instead:
            self.settings[instead] = REQUIRED
        self.record(Verdict.UNSUPPORTED, name, reason + (f"; set {instead}" if instead else ""))

    def expect(self, name: str, kind: Kind, usual: Any, otherwise: str) -> None:
        """For a key of which only one value is what we do."""
        if name in self and not self.is_open(name) and self.get(name, kind) == usual:
            self.skip("this is what always happens", name)
        elif name in self:
            self.refuse(name, otherwise)

    def record(self, verdict: Verdict, name: str, detail: str) -> None:
        details = self.rows[verdict].setdefault(name, [])
        details += [detail] * (detail not in details)

    def forget(self, name: str) -> None:
        for rows in self.rows.values():
            rows.pop(name, None)

    def unsettled(self, prefix: str = "") -> list[str]:
        settled = {name for rows in self.rows.values() for name in rows}
        return [name for name in self.values if name.startswith(prefix) and name not in settled]

    def finish(self, not_needed: Reasons, unsupported: Reasons, prefix: str = "") -> None:
        """Settles what no rule has. `prefix` is what the tables leave out of each name."""
        tables = {Verdict.UNSUPPORTED: unsupported, Verdict.NOT_NEEDED: not_needed}
        patterns = [
            (prefix + pattern, verdict, reason)
            for verdict, table in tables.items()
            for reason, listed in table.items()
            for pattern in listed.split()
        ]
        known = [pattern for pattern, *_ in patterns if "*" not in pattern]
        known += [name for verdict in Verdict for name in self.rows[verdict]]
        for index, name in enumerate(self.unsettled()):
            found = next((row for row in patterns if fnmatchcase(name, row[0])), None)
            if found:
                self.record(found[1], name, found[2])
                continue
            match = _misspelt(name, known) if index < _MOST_SUGGESTIONS else None
            self.refuse(name, "not known here" + (f"; did you mean `{match}`?" if match else ""))

    def error(self, message: str, name: str, help: str | None = None) -> UserError:
        return UserError(message, at=self._locate(name), help=help)


def _misspelt(name: str, known: Iterable[str]) -> str | None:
    """Compares the last parts, since a long section's name would make any two keys look alike."""
    section, dot, last = name.rpartition(".")
    siblings = [k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == section]
    match = nearest(last, siblings)
    return section + dot + match if match and abs(len(match) - len(last)) <= 2 else None
