"""A script's commands. Words stay as they are written, for `words.py` to expand."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    text: str
    items: tuple[str, ...] | None = None
    """The elements, if this assigns an array."""


@dataclass(frozen=True)
class Simple:
    words: tuple[Word, ...]
    position: int


@dataclass(frozen=True)
class Block:
    commands: tuple["Command", ...] = ()
    subshell: bool = False


@dataclass(frozen=True)
class Chain:
    """Commands joined by `&&`, `||` and `!`, each with the operator before it."""

    links: tuple[tuple[str, "Command"], ...]
    position: int


@dataclass(frozen=True)
class If:
    branches: tuple[tuple[Block, Block], ...]
    """Conditions with their bodies. That of `else` is empty."""
    position: int


@dataclass(frozen=True)
class Case:
    subject: str
    branches: tuple[tuple[tuple[str, ...], Block], ...]
    position: int


@dataclass(frozen=True)
class For:
    name: str
    items: tuple[str, ...]
    body: Block
    position: int


@dataclass(frozen=True)
class While:
    condition: "Command"
    body: Block
    position: int
    step: "Command" = Block()


@dataclass(frozen=True)
class Function:
    name: str
    body: "Command"


Command = Simple | Block | Chain | If | Case | For | While | Function
