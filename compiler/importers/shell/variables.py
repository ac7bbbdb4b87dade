"""A script's variables, and what is left of them after a choice that cannot be made."""

import re
from collections.abc import Sequence
from itertools import takewhile

from shardwright.compiler.importers.shell.unknown import unknown

Value = tuple[str, ...]
"""A scalar is an array of one element."""

Variables = dict[str, Value]
"""`@` holds the script's or the function's arguments."""


def merged(outcomes: Sequence[Variables], cause: str) -> Variables:
    """What all outcomes agree on. Of a list of flags, that is the words before the first change."""
    variables = {}
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
        values = list(dict.fromkeys(outcome.get(name, ()) for outcome in outcomes))
        if len(values) == 1:
            variables[name] = values[0]
            continue
        is_scalar = all(len(value) <= 1 for value in values)
        lists = [re.findall(r"\S+", "".join(v)) if is_scalar else list(v) for v in values]
        columns = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
        common = [column[0] for column in columns]
        endings = " or ".join(" ".join(words[len(common) :]) or "nothing" for words in lists)
        words = [*common, unknown(f"${name} ({cause} gives it {endings})")]
        variables[name] = (" ".join(words),) if is_scalar else tuple(words)
    return variables
