"""Errors that are reported in words, as opposed to faults in the program."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Problem(Exception):
    """train.py prints it once and exits with its `status`.

    `at` is the place: a file, a flag or a setting's key.
    """

    status = 1
    is_shared = False
    """Whether all ranks are known to raise it together."""

    def __init__(
        self,
        message: str,
        *,
        at: str | None = None,
        note: str | None = None,
        help: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.at = at
        self.note = note
        self.help = help

    def __str__(self) -> str:
        lines = [f"error: {self.message}"]
        if self.at:
            lines.append(f" --> {self.at}")
        for label, text in (("note", self.note), ("help", self.help)):
            if text:
                lines.append(f"  = {label}: " + text.replace("\n", "\n          "))
        return "\n".join(lines)


class UsageError(Problem):
    """The user's input is wrong. All ranks find that out at once."""

    status = 2
    is_shared = True


class DiskError(Problem):
    """A disk is full or failing. The weights may be half updated, so they must not be saved."""


def shared(problem: Problem) -> Problem:
    """Mark a problem that follows from values which all ranks have, so that all raise it."""
    problem.is_shared = True
    return problem


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to the run folder: {error.strerror or error}",
            at=str(error.filename or folder),
            help="pass --run-dir with a folder that you can write to",
        ) from None


def counted(number: int, noun: str, plural: str = "s", *, zero: str = "0") -> str:
    """For messages: `1 rank`, `1,024 ranks`."""
    amount = f"{number:,}" if number else zero
    return f"{amount} {noun}{'' if number == 1 else plural}"
