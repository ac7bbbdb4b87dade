"""What a rank tells the referee about a call."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Violation(AssertionError):
    """The program does something that may hang, fail or corrupt data on NCCL."""


class Group(NamedTuple):
    number: int
    """Groups are numbered in the order of their creation; 0 is the world."""
    ranks: tuple[int, ...]

    def __str__(self):
        return f"group {self.number} {list(self.ranks)}"


class Transfer(NamedTuple):
    direction: str
    """`send` or `receive`."""
    peer: int
    contents: str

    def __str__(self):
        preposition = "to" if self.direction == "send" else "from"
        return f"{self.direction} {self.contents} {preposition} {self.peer}"


@dataclass(frozen=True)
class Operation:
    kind: str
    group: Group
    details: dict[str, object] = field(default_factory=dict)
    """What all members must pass alike."""
    transfers: tuple[Transfer, ...] = ()
    """What the peers must mirror."""
    place: str = ""

    @property
    def is_batch(self):
        return self.kind == "batch_isend_irecv"

    @property
    def participants(self):
        return {t.peer for t in self.transfers} if self.is_batch else set(self.group.ranks)

    def contents(self, direction, peer):
        """The messages in one direction, in the order in which NCCL matches them."""
        return [t.contents for t in self.transfers if (t.direction, t.peer) == (direction, peer)]

    def __str__(self):
        details = [f"{name}={value}" for name, value in self.details.items()]
        arguments = ", ".join([*details, *map(str, self.transfers)])
        return f"{self.kind}({arguments}) on {self.group} at {self.place}"
