"""Where words, quotes and brackets end."""

import re

MAX_DEPTH = 40
"""Of brackets, blocks and calls within each other."""

PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]{0,80}\w>")
"""As in `DATA=<Specify path>`, which examples leave for their user to fill in."""

_CLOSERS = {"(": ")", "{": "}", "[": "]"}
_SIMPLE_QUOTES = re.compile(r"""'[^']*'|`(?:[^`\\]|\\.)*`|\$'(?:[^'\\]|\\.)*'""", re.DOTALL)
_WORD_END = " \t\n;&|()<>"


class ShellError(Exception):
    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position


def check_depth(depth: int, position: int | None = None) -> None:
    if depth > MAX_DEPTH:
        raise ShellError(f"it is nested more than {MAX_DEPTH} levels deep", position)


def end_of_word(text: str, position: int) -> int:
    while position < len(text):
        if text[position] in _WORD_END and not PLACEHOLDER.match(text, position):
            break
        position = end_of_part(text, position)
    return position


def end_of_part(text: str, start: int, depth: int = 0, *, quoted: bool = False) -> int:
    """The end of the character, escape, quotation or substitution at `start`."""
    check_depth(depth, start)
    first, pair = text[start], text[start : start + 2]
    if first == "\\":
        return min(start + 2, len(text))
    if placeholder := PLACEHOLDER.match(text, start):
        return placeholder.end()
    if pair in ("$(", "${", "$["):
        return end_of_brackets(text, start + 1, depth + 1)
    if first == "`" or (not quoted and (first == "'" or pair == "$'")):
        if match := _SIMPLE_QUOTES.match(text, start):
            return match.end()
        raise ShellError("this quote is never closed", start)
    if first != '"' or quoted:
        return start + 1
    position = start + 1
    while position < len(text):
        if text[position] == '"':
            return position + 1
        position = end_of_part(text, position, depth + 1, quoted=True)
    raise ShellError("this quote is never closed", start)


def end_of_brackets(text: str, start: int, depth: int = 0) -> int:
    opener, position, level = text[start], start, 0
    while position < len(text):
        if opener == "(" and text[position] == "#" and text[position - 1] in " \t\n":
            position = end_of_line(text, position)
            continue
        level += (text[position] == opener) - (text[position] == _CLOSERS[opener])
        if not level:
            return position + 1
        position = end_of_part(text, position, depth)
    raise ShellError(f"this `{opener}` is never closed", start)


def end_of_line(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end
