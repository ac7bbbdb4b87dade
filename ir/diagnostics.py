"""Errors as data: a cause, a place and a fix, with one renderer."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A span on one line of a user's file or command line. Lines and columns count from 1."""

    file: str
    line: int = 0
    text: str = ""
    column: int = 0
    width: int = 0

    def __str__(self) -> str:
        return ":".join([self.file, *(str(n) for n in (self.line, self.column) if n)])


class UserError(Exception):
    """The user's input is wrong. The command line prints it and exits with status 2.

    Code that knows only the config `key` at fault names that; the driver finds its place.
    """

    def __init__(
        self,
        message: str,
        *,
        at: Location | Sequence[Location] | None = None,
        key: str | None = None,
        note: str | None = None,
        help: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.locations = [at] if isinstance(at, Location) else list(at or ())
        self.key = key
        self.note = note
        self.help = help

    def __str__(self) -> str:
        gutter = " " * max((len(str(place.line)) for place in self.locations), default=1)
        lines = [f"error: {self.message}"]
        for place in self.locations:
            lines += _excerpt(place, gutter)
        if self.key and not self.locations:
            lines.append(f"{gutter}--> {self.key}")
        for label, text in (("note", self.note), ("help", self.help)):
            if text:
                lines.append(f"{gutter} = {label}: " + text.replace("\n", f"\n{gutter}         "))
        return "\n".join(lines)


class VerificationError(Exception):
    """The IR breaks one of its own rules: a fault in the compiler, not in the user's input."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a typo of."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return matches[0] if matches else None


def _excerpt(place: Location, gutter: str) -> list[str]:
    lines = [f"{gutter}--> {place}"]
    if place.text:
        number = str(place.line or "").rjust(len(gutter))
        lines += [f"{gutter} |", f"{number} | {place.text.rstrip()}"]
        if place.column:
            lines.append(f"{gutter} | {' ' * (place.column - 1)}{'^' * max(place.width, 1)}")
    return lines
