"""The commands that change variables."""

import re
from collections.abc import Callable, Sequence

from shardwright.compiler.importers.shell.conditions import Truth
from shardwright.compiler.importers.shell.syntax import ASSIGNMENT
from shardwright.compiler.importers.shell.tree import Word
from shardwright.compiler.importers.shell.unknown import is_unknown, unknown
from shardwright.compiler.importers.shell.words import Expander

_CALCULATION = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:(\+\+|--)\s*|([-+*/%]?)=(?!=)(.*))", re.DOTALL)


def assign(words: Expander, word: Word) -> None:
    """`NAME=text`, `NAME[index]=text` or `NAME=(items)`, or the same with `+=`."""
    if not (parts := ASSIGNMENT.match(word.text)):
        return
    name, index, appends, text = parts.groups()
    old = words.variables.get(name, ())
    words.spend(len(old))
    if word.items is not None:
        new = tuple(field for item in word.items for field in words.fields(item))
        if any(item.startswith("[") for item in word.items):
            new = (unknown(f"the associative array ${name}"),)
        words.variables[name] = old + new if appends else new
        return
    place = 0 if index is None else words.number(words.text(index))
    if place is None or not 0 <= place <= len(old):
        words.variables[name] = (unknown(f"the array ${name}"),)
        return
    value = ("".join(old[place : place + 1]) if appends else "") + words.text(text)
    words.spend(len(value))
    words.variables[name] = (*old[:place], value, *old[place + 1 :])


def _calculate(words: Expander, expressions: Sequence[str]) -> Truth:
    value = "0"
    for expression in expressions:
        if parts := _CALCULATION.fullmatch(expression):
            name, step, sign, operand = parts.groups()
            sign, operand = (step[0], "1") if step else (sign, operand)
            value = words.calculated(f"{name} {sign} ({operand})" if sign else operand)
            words.variables[name] = (value,)
        else:
            value = words.calculated(expression)
    return None if is_unknown(value) else value != "0"


def _unset(words: Expander, names: Sequence[str]) -> Truth:
    words.variables |= dict.fromkeys(filter(str.isidentifier, names), ())
    return True


def _read(words: Expander, names: Sequence[str]) -> Truth:
    words.variables |= {name: (unknown(f"${name}"),) for name in names if name.isidentifier()}
    return None


def _getopts(words: Expander, names: Sequence[str]) -> Truth:
    return _read(words, [*names[1:], "OPTARG"]) if words.variables["@"] else False


def _shift(words: Expander, count: Sequence[str]) -> Truth:
    words.variables["@"] = words.variables["@"][words.number("".join(count) or "1") :]
    return True


def _set(words: Expander, arguments: Sequence[str]) -> Truth:
    if arguments[:1] == ["--"]:
        words.variables["@"] = tuple(arguments[1:])
    return True


BUILT_INS: dict[str, Callable[[Expander, Sequence[str]], Truth]] = {
    "let": _calculate,
    "unset": _unset,
    **dict.fromkeys(("read", "mapfile", "readarray"), _read),
    "getopts": _getopts,
    "shift": _shift,
    "set": _set,
}
