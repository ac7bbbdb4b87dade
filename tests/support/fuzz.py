"""Damaged copies of a valid text. A parser must read each one or refuse it with a `UserError`."""

import os
import random
import re

from shardwright.ir.diagnostics import UserError

_ODD = [
    *"()[]{}\"'\\#,.:;=*-%\n\t\0é²٣\ufeff\u2028",
    *("", "0", "-1", "1e9", "1e999", "0.5", "1_", "9" * 30, "9" * 5000, "(" * 2000, "-" * 2000),
]


def fuzz(read, text, cases):
    """FUZZ=100 runs a hundred times the cases. Returns the share of them that was refused."""
    words, refused = re.findall(r"\w+|\s+|.", text), 0
    places = [index for index, word in enumerate(words) if word.strip(" ")]
    cases *= int(os.environ.get("FUZZ", "1"))
    for seed in range(cases):
        draw, changed = random.Random(seed), list(words)
        for place in draw.sample(places, draw.choice([1, 1, 2])):
            # A word of the same kind keeps the syntax, and so reaches the checks behind it.
            alike = [word for word in words if _kind(word) == _kind(words[place])]
            odd = draw.choice(_ODD)
            changed[place] = draw.choice([draw.choice(alike), odd, odd + words[place]])
        try:
            read("".join(changed))
        except UserError as error:
            assert error.locations or error.key, f"seed {seed}: {error}"
            assert str(error).startswith("error: ")
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}:\n{''.join(changed)}")
            raise
    return refused / cases


def _kind(word):
    return word.isdigit(), word.isidentifier()
