"""`test`, `[` and `[[`. The answer is None where it depends on the machine or on unknown text."""

import operator
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shardwright.compiler.importers.shell.unknown import is_unknown
from shardwright.compiler.importers.shell.words import Expander

Truth = bool | None

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def either(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def matches(expander: Expander, subject: str, pattern: str) -> Truth:
    """`subject` is expanded already. A pattern that is all in quotes is plain text."""
    text = expander.text(pattern)
    if pattern == "*":
        return True
    if is_unknown(subject + text):
        return None
    is_quoted = pattern[0] == pattern[-1] and pattern[0] in "\"'"
    return subject == text if is_quoted else fnmatchcase(subject, text)


def holds(expander: Expander, words: Sequence[str]) -> Truth:
    """`words` are a test's operands, as they are written."""
    if "(" in words or "\\(" in words:
        return None
    if len(parts := _split(words, ("||", "-o"))) > 1:
        return either(holds(expander, part) for part in parts)
    if len(parts := _split(words, ("&&", "-a"))) > 1:
        return negated(either(negated(holds(expander, part)) for part in parts))
    if words and words[0] == "!":
        return negated(_primary(expander, words[1:]))
    return _primary(expander, words)


def _primary(expander: Expander, words: Sequence[str]) -> Truth:
    match words:
        case ["-z", word]:
            return negated(_primary(expander, [word]))
        case ["-n", word] | [word]:
            text = "" if expander.is_unset(word) else expander.text(word)
            return None if is_unknown(text) else bool(text)
        case [left, "=" | "==" | "!=" as sign, right]:
            same = matches(expander, expander.text(left), right)
            return negated(same) if sign == "!=" else same
        case [left, sign, right] if sign in _COMPARISONS:
            numbers = [expander.number(expander.text(word)) for word in (left, right)]
            return None if None in numbers else _COMPARISONS[sign](*numbers)
    return None


def _split(words: Sequence[str], separators: tuple[str, ...]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word in separators:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts
