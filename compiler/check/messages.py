"""What passes between `check` and the ranks. A rank pauses, answers requests, and goes on."""

import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from torch import Tensor

SOCKET = "socket"

Point = Literal["start", "batch", "gradients", "update", "end"]


@dataclass(frozen=True)
class Pause:
    point: Point
    content: Any = None


@dataclass(frozen=True)
class Crash:
    cause: str
    frames: list[tuple[str, int]]
    """Files and lines, innermost first."""


@dataclass(frozen=True)
class Refusal:
    """The program's own `UsageError`."""

    message: str
    at: str | None
    note: str | None
    help: str | None


class LossScale(NamedTuple):
    """What a step's gradients are multiplied by."""

    value: float = 1.0
    can_fall: bool = False


class Piece(NamedTuple):
    """A box of an unsharded tensor."""

    offsets: tuple[int, ...]
    values: Tensor


class Record(NamedTuple):
    """One call of a function in blocks.py."""

    function: str
    results: list[Tensor]


def stack_file(rank: int) -> str:
    """Where a rank writes its stack when it is asked to, or dies of a signal."""
    return f"stack-{rank}"


def send(connection: Connection, message: object) -> None:
    # The connection's own pickler would move tensors to shared memory, which may be tiny.
    connection.send_bytes(pickle.dumps(message))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
