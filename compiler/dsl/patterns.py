"""Patterns of module paths: from a pattern to the modules it names, and back."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from shardwright.compiler.config.limits import CHOICES, NESTING
from shardwright.compiler.dsl.syntax import read_string
from shardwright.ir.diagnostics import Location, UserError, nearest

EVERYTHING = "*"

_QUOTED = r'"(?:\\.|[^"\\])*"'
_PLAIN = rf"(?:[\w*.]|{_QUOTED})+"
_BRACES = rf'\{{(?:{_QUOTED}|[^{{}}"])*\}}'

_Row = tuple[tuple[str, ...], ...]
"""The names to choose from at each position of a path."""


@dataclass(frozen=True)
class Pattern:
    text: str
    at: Location
    statement: str = "write"
    """The words that lead up to the pattern, for suggesting a better one."""
    alternative: str = ""
    """What else the user could do, should the pattern match nothing."""


@dataclass(frozen=True)
class _Part:
    """What lies between two dots."""

    text: str
    name: re.Pattern[str]


_ANY_DEPTH = _Part("**", re.compile(".*"))


class ModuleTree:
    """The paths of a model's modules, in the order in which the model declares them."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self._order = {path: index for index, path in enumerate(self.modules)}
        self._children: dict[str, list[str]] = {path: [] for path in self.modules}
        for path in filter(None, self.modules):
            parent, _, name = path.rpartition(".")
            self._children[parent].append(name)

    def match(self, pattern: Pattern) -> list[str]:
        """The paths that a pattern names. A module that is used in two places has two."""
        if pattern.text == EVERYTHING:
            return list(filter(None, self.modules))
        found: set[str] = set()
        # Each choice in braces has to match, or a typo in one would pass unseen.
        pieces = re.findall(f"{_BRACES}|{_PLAIN}", pattern.text)
        if len(pieces) > 2 * NESTING.most:
            raise NESTING.error("this pattern", at=pattern.at)
        for count, text in enumerate(_expand(pieces, pattern.at)):
            if count == CHOICES.most:
                raise CHOICES.error("this pattern", at=pattern.at, help="use `*` for some braces")
            found |= self._match_anywhere(_parts(text, pattern.at), pattern)
        return self.in_order(found)

    def in_order(self, paths: Iterable[str]) -> list[str]:
        return sorted(set(paths), key=self._order.__getitem__)

    def parameter_owners(self, paths: Iterable[str]) -> list[str]:
        """These modules, with each that only holds others replaced by those that have weights."""
        owners = []
        for path in paths:
            if list(self.modules[path].parameters(recurse=False)):
                owners.append(path)
            else:
                owners += self.parameter_owners(_join(path, name) for name in self._children[path])
        return owners

    def compress(self, paths: Iterable[str]) -> list[str]:
        """A few patterns that together match exactly these paths."""
        rows: list[_Row] = [
            tuple((name,) for name in path.split(".")) for path in self.in_order(paths)
        ]
        depth = max(map(len, rows), default=0)
        for numbered, position in itertools.product((True, False), reversed(range(depth))):
            rows = _merge(rows, position, numbered)
        return [".".join(self._spell(row, at) for at in range(len(row))) for row in rows]

    def _spell(self, row: _Row, position: int) -> str:
        names = row[position]
        if not _is_index(names[0]):
            spelled = list(map(quote_path, names))
            return spelled[0] if len(names) == 1 else "{" + ", ".join(spelled) + "}"
        parents = (".".join(parent) for parent in itertools.product(*row[:position]))
        is_whole = all(set(self._children[parent]) == set(names) for parent in parents)
        if is_whole and len(row) > 1:  # a lone `*` would mean everything
            return "*"
        return names[0] if len(names) == 1 else "{" + _ranges(sorted(map(int, names))) + "}"

    def _walk(self, start: str, parts: Sequence[_Part]) -> set[str]:
        paths = {start}
        for part in parts:
            if part is _ANY_DEPTH:
                paths = {below for path in paths for below in self._subtree(path)}
            else:
                paths = {
                    _join(path, name)
                    for path in paths
                    for name in self._children[path]
                    if part.name.fullmatch(name)
                }
        return paths - {""}

    def _subtree(self, path: str) -> Iterator[str]:
        yield path
        for name in self._children[path]:
            yield from self._subtree(_join(path, name))

    def _starts(self, parts: Sequence[_Part]) -> list[str]:
        """The modules below which these parts match: the root alone, if they match there."""
        if self._walk("", parts):
            return [""]
        return [path for path in self.modules if self._walk(path, parts)]

    def _match_anywhere(self, parts: Sequence[_Part], pattern: Pattern) -> set[str]:
        starts, text = self._starts(parts), _text(parts)
        if not starts:
            raise self._missing(parts, pattern)
        if len(starts) > 1:
            raise UserError(
                f"`{text}` is ambiguous",
                at=pattern.at,
                note=f"it is found in `{starts[0]}` and in `{starts[1]}`"
                + (f", and in {len(starts) - 2} more" if len(starts) > 2 else ""),
                help=f"write `{quote_path(starts[0])}.{text}` for one, or `**.{text}` for all",
            )
        return self._walk(starts[0], parts)

    def _missing(self, parts: Sequence[_Part], pattern: Pattern) -> UserError:
        """Explains the first part that leads nowhere."""
        good = next((n for n in reversed(range(1, len(parts))) if self._starts(parts[:n])), 0)
        head, word, tail = parts[:good], parts[good].text.strip('"'), parts[good + 1 :]
        parents = [path for start in self._starts(head) for path in self._walk(start, head)]
        parents = self.in_order(parents) if head else [""]
        names = list(dict.fromkeys(name for path in parents for name in self._children[path]))
        owner = f"`{_text(head)}`" if head else "the model"

        if any(word in self.modules[path]._parameters for path in parents):
            note, better = f"`{word}` is a parameter, and patterns name modules", _text(head)
        elif names and all(map(_is_index, names)):
            note = f"{owner} has {len(names)} entries, {names[0]} to {names[-1]}"
            better = _join(_text(head), names[len(names) // 2], _text(tail))
        else:
            note = f"{owner} holds " + (", ".join(f"`{name}`" for name in names) or "no modules")
            everywhere = itertools.chain.from_iterable(self._children.values())
            match = nearest(word, names if head else dict.fromkeys(everywhere))
            better = _join(_text(head), quote_path(match), _text(tail)) if match else ""
        fixes = [f"{pattern.statement} `{better}`" if better else "", pattern.alternative]
        return UserError(
            f"`{_text(parts)}` is not in the model",
            at=pattern.at,
            note=note,
            help=", or ".join(filter(None, fixes)),
        )


def names_everything(patterns: Iterable[Pattern]) -> bool:
    return any(pattern.text == EVERYTHING for pattern in patterns)


def quote_path(path: str) -> str:
    """The pattern that matches this path and no other."""
    return ".".join(
        name if re.fullmatch(r"\w+", name) else json.dumps(name) for name in path.split(".")
    )


def _expand(pieces: Sequence[str], at: Location) -> Iterator[str]:
    """Every way to choose from the braces; lazily, as a range may be far longer than the model."""
    if not pieces:
        yield ""
        return
    for choice in _choices(pieces[0], at):
        for rest in _expand(pieces[1:], at):
            yield choice + rest


def _choices(piece: str, at: Location) -> Iterator[str]:
    if not piece.startswith("{"):
        yield piece
        return
    for choice in re.findall(rf'[{{,]((?:{_QUOTED}|[^,"}}])*)', piece):
        choice = choice.strip()
        if bounds := re.fullmatch(r"([0-9]{1,18})\s*\.\.\s*([0-9]{1,18})", choice):
            first, last = int(bounds[1]), int(bounds[2])
            if first > last:
                raise UserError(
                    f"the range `{choice}` is empty", at=at, help=f"write `{last}..{first}`"
                )
            yield from map(str, range(first, last + 1))
        elif re.fullmatch(_PLAIN, choice):
            yield choice
        else:
            raise UserError(
                f"cannot read `{piece}`",
                at=at,
                help="list names as `{up, down}`, and entries as `{0..3}`",
            )


def _parts(text: str, at: Location) -> list[_Part]:
    parts = []
    for part in re.findall(rf'\.((?:{_QUOTED}|[^."])*)', "." + text):
        if not part:
            raise UserError(
                f"`{text}` lacks a name beside a dot", at=at, help="write a range as `{0..3}`"
            )
        parts.append(_ANY_DEPTH if part == "**" else _Part(part, _name_regex(part, at)))
    return parts


def _name_regex(part: str, at: Location) -> re.Pattern[str]:
    regex = ""
    for quoted, stars, plain in re.findall(rf"({_QUOTED})|(\*+)|(\w+)", part):
        literal = read_string(quoted, at) if quoted else plain
        if "." in literal:
            raise UserError(
                f"{quoted} has a dot inside quotes",
                at=at,
                help=f"quote each name alone: {quote_path(literal)}",
            )
        regex += ".*" if stars else re.escape(literal)
    return re.compile(regex, re.DOTALL)


def _merge(rows: Sequence[_Row], position: int, numbered: bool) -> list[_Row]:
    """Joins rows that differ only at `position`, where they all have numbers or all have names."""
    groups = defaultdict(list)
    for row in rows:
        joins = len(row) > position and _is_index(row[position][0]) == numbered
        groups[(*row[:position], None, *row[position + 1 :]) if joins else row].append(row)
    merged = []
    for first, *others in groups.values():
        if others:
            names = first[position] + tuple(name for row in others for name in row[position])
            first = (*first[:position], names, *first[position + 1 :])
        merged.append(first)
    return merged


def _ranges(numbers: Sequence[int]) -> str:
    runs = []
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}..{rest[-1]}" if rest else str(first))
    return ", ".join(runs)


def _is_index(name: str) -> bool:
    return re.fullmatch("0|[1-9][0-9]*", name) is not None


def _text(parts: Sequence[_Part]) -> str:
    return ".".join(part.text for part in parts)


def _join(*paths: str) -> str:
    return ".".join(filter(None, paths))
