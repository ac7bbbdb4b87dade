"""Text that only running the script would tell.

It is a mark inside an ordinary string, so it survives joining, splitting and `eval`, and its
description is in hex, so that no shell syntax in it takes effect.
"""

import re

_MARK = re.compile(r"\0((?:[0-9a-f]{2})*)\0")
_LONGEST = 300


def unknown(description: str) -> str:
    text = " ".join(describe(description).split())
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "..."
    return f"\0{text.encode(errors='replace').hex()}\0"


def is_unknown(text: str) -> bool:
    return "\0" in text


def is_only_unknown(text: str) -> bool:
    return _MARK.fullmatch(text) is not None


def describe(text: str) -> str:
    """The text for messages, with each unknown part as the script spells it."""
    spelled = _MARK.sub(lambda mark: bytes.fromhex(mark[1]).decode(errors="replace"), text)
    return spelled.replace("\0", "")
