"""A place in a script, and the tokens that follow it."""

import re

from shardwright.compiler.importers.shell.scanner import (
    PLACEHOLDER,
    ShellError,
    end_of_brackets,
    end_of_line,
    end_of_word,
)

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"&>>?|\d*(?:<<<|<<-?|[<>]&|>>|>\||<>|[<>](?!\())")


class Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.position, self.depth = text, 0, 0
        self.documents: list[str] = []
        """The delimiters of here-documents that start on the next line."""

    def redirection(self) -> bool:
        if PLACEHOLDER.match(self.text, self.blanks()):
            return False
        if operator := self.match(_REDIRECTION):
            target = self.word()
            if operator.lstrip("0123456789") in ("<<", "<<-"):
                self.documents.append(re.sub(r"""["'\\]""", "", target))
        return bool(operator)

    def has_word(self) -> bool:
        start = self.blanks()
        return self.text.startswith(("<(", ">("), start) or end_of_word(self.text, start) > start

    def word(self) -> str:
        start = self.blanks()
        if self.text.startswith(("<(", ">("), start):
            self.position = end_of_brackets(self.text, start + 1)
            return "$" + self.text[start + 1 : self.position]
        self.position = end_of_word(self.text, start)
        if self.position == start:
            raise self.unexpected()
        return self.text[start : self.position]

    def blanks(self) -> int:
        blanks = _BLANKS.match(self.text, self.position)
        self.position = blanks.end() if blanks else self.position
        return self.position

    def lines(self) -> int:
        """Passes over blanks, comments, line ends and the here-documents after them."""
        while self.text.startswith("\n", self.blanks()):
            self.position += 1
            while self.documents and self.position < len(self.text):
                end = end_of_line(self.text, self.position)
                if self.text[self.position : end].strip() == self.documents[0]:
                    del self.documents[0]
                self.position = min(end + 1, len(self.text))
        return self.position

    def match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.blanks())
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def take(self, token: str) -> bool:
        end = self.blanks() + len(token)
        ends_here = token[0] in "()&|;" or self.text[end : end + 1] in " \t\n;&|()<>"
        found = self.text.startswith(token, self.position) and ends_here
        self.position = end if found else self.position
        return found

    def expect(self, token: str) -> None:
        self.lines()
        if not self.take(token):
            raise ShellError(f"`{token}` is missing", self.position)

    def unexpected(self) -> ShellError:
        found = self.text[self.position : self.position + 20].partition("\n")[0]
        what = f"`{found.split()[0]}` is out of place" if found.strip() else "a word is missing"
        return ShellError(what, self.position)
