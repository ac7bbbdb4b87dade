"""A user's text file as a stream of pieces that can be tokenised one by one."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from shardwright.backends.runtime.data.tokens import unsupported_format
from shardwright.ir.diagnostics import Location, UserError

BLOCK_BYTES = 2**18

_MARKS = [
    # Longest first: UTF-32's mark begins with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
_CUTS = [
    # Places that tokenizers do not merge across, best first: a lone newline, a lone space.
    re.compile(r".*\S\n(?=\S)", re.DOTALL),
    re.compile(r".*\S(?= \S)", re.DOTALL),
    re.compile(r".*", re.DOTALL),
]


def read_text(path: Path) -> Iterator[str]:
    """UTF-8, or what a byte-order mark says. The mark is dropped and lines end in `\\n`."""
    pending, blank = "", True
    for block in _decode(path):
        if blank and path.suffix.lower() != ".txt" and _starts_with_record(block):
            raise unsupported_format(path, "JSON Lines")
        blank = blank and not block.strip()
        if pending:
            pending += block
            cut = next(match.end() for pattern in _CUTS if (match := pattern.match(pending)))
            yield pending[:cut]
            pending = pending[cut:]
        else:
            pending = block
    if blank:
        raise UserError(
            "the data file holds no text", at=Location(str(path)), help="check what wrote it"
        )
    yield pending


def _decode(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        head = file.peek(4)
        encoding = next((name for marks, name in _MARKS if head.startswith(marks)), "utf-8-sig")
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        line = 1
        while data := file.read(BLOCK_BYTES):
            try:
                block = decoder.decode(data, final=not file.peek(1))
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, errors="ignore")
                raise UserError(
                    f"the text is not valid {error.encoding.upper()}: "
                    f"it has the byte {error.object[error.start]:#04x} on this line",
                    at=Location(str(path), line + before.count("\n")),
                    help="save it as UTF-8, for example with `iconv -f cp1252 -t utf-8`; "
                    "if it holds uint16 tokens, end its name in .bin",
                ) from None
            if "\0" in block:
                raise UserError(
                    "the file is not UTF-8 text: it has a zero byte on this line",
                    at=Location(str(path), line + block.count("\n", 0, block.index("\0"))),
                    note="UTF-16 is recognised only by its byte-order mark",
                    help="save it as UTF-8; if it holds uint16 tokens, end its name in .bin",
                )
            line += block.count("\n")
            yield block


def _starts_with_record(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except ValueError:
        return False
