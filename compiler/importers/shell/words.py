"""Expands a word: quotes, variables, arrays, arithmetic and a few harmless substitutions."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from shardwright.compiler.importers.shell import syntax
from shardwright.compiler.importers.shell.arithmetic import evaluate
from shardwright.compiler.importers.shell.scanner import ShellError, check_depth, end_of_part
from shardwright.compiler.importers.shell.tree import Simple
from shardwright.compiler.importers.shell.unknown import is_unknown, unknown
from shardwright.compiler.importers.shell.variables import Value, Variables

MAX_WORK = 5_000_000
"""Characters expanded in all, which bounds loops and values that double."""

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])", re.ASCII)
_PARAMETER = re.compile(
    r"(#?)([A-Za-z_]\w*|\d{1,3}|[@*])(?:\[([^\]]*)\])?(.*)", re.DOTALL | re.ASCII
)
_OPERATOR = re.compile(r"(:?[-=+?]|##?|%%?|//?|\^\^|,,)(.*)", re.DOTALL)
_RANGE = re.compile(r"\{(\d{1,4})\.\.(\d{1,4})\}")
_LONGEST_MATCHED = 2000

_Piece = str | None
"""Text to join to the current field, or None to end that field."""


class _Quoted(str):
    """The quoted default of `${NAME:-"a b"}`, which is not split."""


class Expander:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.assumed_unset: dict[str, None] = {}
        """Names that the script tested, and that its caller may have set."""
        self._work = self._depth = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise ShellError(f"it expands to more than {MAX_WORK:,} characters")

    def fields(self, word: str) -> list[str]:
        if span := _RANGE.fullmatch(word):
            self.spend(10 * int(span[2]))
            return [str(n) for n in range(int(span[1]), int(span[2]) + 1)]
        fields: list[list[str]] = [[]]
        for piece in self._pieces(word, quoted=False, split=True):
            if piece is None:
                fields.append([])
            else:
                fields[-1].append(piece)
        return ["".join(field) for field in fields if field]

    def text(self, word: str) -> str:
        pieces = self._pieces(word, quoted=False, split=False)
        return "".join(" " if piece is None else piece for piece in pieces)

    def number(self, expression: str) -> int | None:
        """Takes text that is expanded already."""
        self.spend(20 * len(expression))
        return evaluate(expression, lambda name: "".join(self.variables.get(name, ("\0",))[:1]))

    def calculated(self, expression: str) -> str:
        number = self.number(expression)
        return unknown(f"$(({expression}))") if number is None else str(number)

    def is_unset(self, word: str) -> bool:
        """Whether the word is one variable with no value, which is from then on taken as empty."""
        name = re.fullmatch(r'"?\$\{?(\w+)\}?"?', word)
        if name and self._lookup(name[1]) is None:
            self.assumed_unset[name[1]] = None
            return True
        return False

    def _pieces(self, word: str, *, quoted: bool, split: bool) -> Iterator[_Piece]:
        position = 0
        while position < len(word):
            variable = _VARIABLE.match(word, position)
            end = variable.end() if variable else end_of_part(word, position, quoted=quoted)
            part, position = word[position:end], end
            self.spend(len(part))
            if len(part) == 1:
                yield part
            elif part[0] == "<":
                yield unknown(part)
            elif part[0] == "\\":
                if part[1] != "\n":
                    yield part if quoted and part[1] not in '$`"\\' else part[1]
            elif part[0] == "'" or part.startswith("$'"):
                yield part.removeprefix("$")[1:-1]
            elif part[0] == '"':
                yield from self._pieces(part[1:-1], quoted=True, split=False) if part[2:] else [""]
            else:
                self._depth += 1
                check_depth(self._depth)
                values = self._substitute(part)
                self._depth -= 1
                self.spend(sum(map(len, values)) + len(values))
                splits = split and not (values and isinstance(values[0], _Quoted))
                words = re.split(r"[ \t\n]+", " ".join(values)) if splits else values
                for index, text in enumerate(words):
                    yield from [None] * bool(index) + [text] * bool(text or not splits)

    def _substitute(self, part: str) -> Value:
        if part.startswith("$((") and part.endswith("))"):
            return (self.calculated(self.text(part[3:-2])),)
        if part.startswith("$["):
            return (self.calculated(self.text(part[2:-1])),)
        if part.startswith(("$(", "`")):
            output = self._output(part[1 + (part[0] == "$") : -1])
            return (unknown(part) if output is None else output,)
        values = self._parameter(part[2:-1] if part.startswith("${") else part[1:])
        return (unknown(part),) if values is None else values

    def _output(self, script: str) -> str | None:
        """What a command prints, where its words alone decide that."""
        try:
            commands = syntax.parse(script).commands
        except ShellError:
            return None
        if len(commands) != 1 or not isinstance(commands[0], Simple):
            return None
        match [field for word in commands[0].words for field in self.fields(word.text)]:
            case ["echo", *words] if not "".join(words).startswith(("-n", "-e")):
                return " ".join(words)
            case ["expr", *words]:
                return self.calculated(" ".join(words))
            case ["seq", first, last] if (first + last).isdecimal():
                return " ".join(self.fields(f"{{{first}..{last}}}"))
            case ["pwd"]:
                return str(Path.cwd())
            case ["dirname", path] if not is_unknown(path):
                return os.path.dirname(path) or "."
            case ["basename", path] if not is_unknown(path):
                return os.path.basename(path.rstrip("/"))
        return None

    def _lookup(self, name: str) -> Value | None:
        if re.fullmatch(r"[1-9]\d{0,2}", name):
            return self.variables["@"][int(name) - 1 : int(name)] or None
        if name in "@*" and not self.variables["@"]:
            self.assumed_unset["@"] = None
        return self.variables.get("@" if name == "*" else name)

    def _parameter(self, text: str) -> Value | None:
        if text == "#":
            return (str(len(self._lookup("@") or ())),)
        if not (parts := _PARAMETER.fullmatch(text)):
            return None
        counts, name, index, rest = parts.groups()
        values = self._lookup(name)
        is_list = name in "@*" or index in ("@", "*")
        if values is not None and not is_list:
            if (place := self.number(self.text(index)) if index else 0) is None:
                return None
            # An array that a condition may have changed ends in a mark, which has no one place.
            if place and values and is_unknown(values[-1]) and not 0 < place < len(values) - 1:
                return None
            values = values[place:][:1] or ("",)
        if values is not None and "*" in (name, index):
            values = (" ".join(values),)
        if counts:
            if values is None or rest or is_unknown("".join(values)):
                return None
            return (str(len(self.variables.get(name, values) if is_list else values[0])),)
        if not rest:
            return values
        operation = _OPERATOR.fullmatch(rest)
        return self._operate(name, values, operation[1], operation[2]) if operation else None

    def _default(self, word: str) -> str:
        is_quoted = word.startswith(("'", '"')) and end_of_part(word, 0) == len(word)
        return _Quoted(self.text(word)) if is_quoted else self.text(word)

    def _operate(self, name: str, values: Value | None, sign: str, word: str) -> Value | None:
        if sign[-1] in "-=+":
            if values is None:
                self.assumed_unset[name] = None
            is_empty = values is None or (sign[0] == ":" and not any(values))
            if sign[-1] == "+":
                if is_unknown("".join(values or ())):
                    return None
                return () if is_empty else (self._default(word),)
            if is_empty:
                values = (self._default(word) if sign[-1] == "-" else self.text(word),)
                if sign[-1] == "=":
                    self.variables[name] = values
            return values
        if sign[-1] == "?":
            return values
        operand = self.text(word)
        whole = "".join([*(values or ()), operand])
        if values is None or is_unknown(whole) or len(whole) > _LONGEST_MATCHED:
            return None
        if sign[0] == "/" and re.search(r"[*?\[]|^[#%/]|^$", operand):
            return None
        self.spend(len(whole) ** 2 // 100)
        return tuple(_edited(value, sign, operand) for value in values)


def _edited(value: str, sign: str, operand: str) -> str:
    if sign in ("^^", ",,"):
        return value.upper() if sign == "^^" else value.lower()
    if sign[0] == "/":
        old, _, new = operand.partition("/")
        return value.replace(old, new, -1 if sign == "//" else 1)
    cuts = range(len(value) + 1)
    for cut in reversed(cuts) if sign in ("##", "%") else cuts:
        removed, kept = (value[:cut], value[cut:])[:: 1 if sign[0] == "#" else -1]
        if fnmatchcase(removed, operand):
            return kept
    return value
