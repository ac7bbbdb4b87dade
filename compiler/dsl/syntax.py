"""Finds, reads and parses .sw files."""

import codecs
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from shardwright import conf
from shardwright.compiler.config.limits import NESTING, read_limited
from shardwright.ir.diagnostics import Location, UserError, nearest

SHIPPED_MODELS = Path(conf.__file__).parent / "models"

_OPERATORS = {"PLUS", "MINUS", "TIMES", "POWER", "COMPARISON", "AND", "OR", "IF"}
_TERMINALS = {
    "$END": "the end of the file",
    "_NL": "the end of the line",
    "NAME": "a name",
    "WORD": "a name",
    "NUMBER": "a number",
    "DIGITS": "a number",
    "STRING": "a quoted text",
    "PATTERN": "a module path",
}


class Node(Tree[Token]):
    """A node of the syntax tree. Its rule in the grammar says what each child is."""

    children: list[Any]


@dataclass(frozen=True)
class Source:
    """A file's text, which turns nodes of its tree into places."""

    file: str
    text: str

    def locate(self, node: Node | Token) -> Location:
        start, end = _extent(node)
        return self.span(start, end)

    def span(self, start: int, end: int) -> Location:
        """The place of `text[start:end]`, cut off at the end of its first line."""
        line_start = self.text.rfind("\n", 0, start) + 1
        line = self.text[line_start:].partition("\n")[0]
        column = start - line_start
        return Location(
            self.file,
            line=self.text.count("\n", 0, start) + 1,
            text=line.replace("\t", " "),  # one column for each character, so that carets line up
            column=column + 1,
            width=min(end - start, len(line) - column),
        )

    def quote(self, node: Node | Token) -> str:
        """The node as the user wrote it, on one line and in backticks."""
        start, end = _extent(node)
        return "`" + " ".join(self.text[start:end].split()) + "`"

    def error(
        self, message: str, node: Node | Token, *, note: str | None = None, help: str | None = None
    ) -> UserError:
        return UserError(message, at=self.locate(node), note=note, help=help)


def find_model(spec: str) -> Path:
    """The file of a shipped model's name, or of a path."""
    shipped = {path.stem: path for path in sorted(SHIPPED_MODELS.glob("*.sw"))}
    if spec in shipped:
        return shipped[spec]
    if Path(spec).is_file():
        return Path(spec)
    raise UserError(
        f"`{spec}` is neither a file nor a shipped model",
        key="model.spec",
        help=suggest(Path(spec).stem, shipped, "the shipped models are"),
    )


def parse_file(path: Path, key: str) -> tuple[Source, Node]:
    """Parses the file that the config names under `key`."""
    source = Source(str(path), _decode(read_limited(path, str(path), key)))
    try:
        return source, cast(Node, _parser().parse(source.text))
    except _TooDeep as error:
        raise NESTING.error("this expression", at=source.locate(error.args[0])) from None
    except UnexpectedToken as error:
        raise _unexpected_token(source, error) from None
    except UnexpectedCharacters as error:
        raise _unexpected_character(source, error) from None


def read_number(text: str) -> int | float:
    number = float(text)  # infinite for thousands of digits, which `int` refuses to read
    is_whole = text.replace("_", "").isdigit() and math.isfinite(number)
    return int(text.lstrip("0_") or 0) if is_whole else number


def read_string(text: str, at: Location) -> str:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        raise UserError(
            f"{text} has an unknown escape", at=at, help=r"write \\ for a backslash"
        ) from None


def suggest(word: str, choices: Iterable[str], lead: str = "the choices are") -> str | None:
    """The help line for an unknown word: the nearest choice, or else all of them."""
    choices = list(choices)
    by_lower_case = {choice.lower(): choice for choice in choices}
    if match := by_lower_case.get(word.lower()) or nearest(word, choices):
        return f"did you mean `{match}`?"
    return f"{lead} {', '.join(f'`{choice}`' for choice in choices)}" if choices else None


def _extent(node: Node | Token) -> tuple[int, int]:
    span = node if isinstance(node, Token) else node.meta
    return span.start_pos or 0, span.end_pos or 0


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding do no harm in a comment, and are a syntax error elsewhere.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


class _TooDeep(Exception):
    """Holds the bracket that goes over the limit."""


class _JoinBracketedLines(PostLex):
    # With NAME in every state, a keyword matches only as a whole word.
    always_accept = ("_NL", "NAME")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            depth += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
            if depth > NESTING.most:
                raise _TooDeep(token)
            if token.type != "_NL" or depth == 0:
                yield token


@functools.cache
def _parser() -> Lark:
    return Lark.open(
        "grammar.lark",
        rel_to=__file__,
        parser="lalr",
        postlex=_JoinBracketedLines(),
        propagate_positions=True,
        tree_class=Node,
    )


def _unexpected_token(source: Source, error: UnexpectedToken) -> UserError:
    token, accepted = error.token, set(error.accepts or error.expected)
    start = len(source.text.rstrip()) if token.type == "$END" else _extent(token)[0]
    if token.type in ("$END", "_NL"):
        found, width = _TERMINALS[token.type], 1
    else:
        # Out of context the lexer may have taken too much, or too little, for one token.
        word = re.match(r"\w+|.", source.text[start:])
        assert word
        found, width = f"`{word[0]}`", len(word[0])

    if "MINUS" in accepted and "PLUS" not in accepted:
        expected = ["a value"]
    else:
        if "PLUS" in accepted:  # listing all that may continue a value would hide what is missing
            accepted -= _OPERATORS | {"LPAR", "LSQB", "DOT"}
        expected = sorted({_describe_terminal(name) for name in accepted}) or ["an operator"]
    keywords = [text.strip("`") for text in expected if re.fullmatch(r"`\w+`", text)]
    match = nearest(found.strip("`").lower(), keywords)
    help = f"did you mean `{match}`?" if match else None
    if found == "`}`" and ("RETURN" in accepted or accepted == {"_NL"}):
        expected, help = ["`return`"], "end `forward` by returning its result"
    listed = " or ".join(filter(None, [", ".join(expected[:-1]), expected[-1]]))
    help = help or f"write {listed if len(expected) <= 3 else 'one of them'} here"
    return UserError(
        f"expected {listed}, but found {found}",
        at=source.span(start, start + width),
        note=_unclosed_bracket(source, start, accepted, token),
        help=help,
    )


def _unexpected_character(source: Source, error: UnexpectedCharacters) -> UserError:
    start, character = error.pos_in_stream or 0, error.char
    at = source.span(start, start + 1)
    if character in "\0\ufffd":
        return UserError(
            "the file is not UTF-8 text", at=Location(at.file, at.line), help="save it as UTF-8"
        )
    shown = f"`{character}`" if character.isprintable() else f"U+{ord(character):04X}"
    quoting = 'put text between two `"` on one line' if character in "'\"\u201c\u201d" else None
    return UserError(f"unexpected character {shown}", at=at, help=quoting)


def _describe_terminal(name: str) -> str:
    return _TERMINALS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`"


def _unclosed_bracket(source: Source, end: int, accepted: set[str], found: Token) -> str | None:
    """Names an open bracket on an earlier line, where the mistake probably is."""
    if found.type != "$END" and not accepted & {"RPAR", "RSQB"}:
        return None
    opened = []
    for match in re.finditer(r'#.*|"(?:\\.|[^"\\\n])*"|[][(){}]', source.text[:end]):
        if match[0] in "([{":
            opened.append(match)
        elif match[0] in ")]}" and opened:
            opened.pop()
    if not opened or "\n" not in source.text[opened[-1].start() : end]:
        return None
    return f"the `{opened[-1][0]}` on line {source.span(*opened[-1].span()).line} is still open"
