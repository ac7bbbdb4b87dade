"""A user's text file as a stream of pieces that can be tokenised one by one."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from shardwright.backends.runtime.data.formats import GZIP
from shardwright.ir.diagnostics import Location, UserError

BLOCK_BYTES = 2**18

Progress = Callable[[int], object]
"""Is told how many more bytes of a file have been read."""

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


def read_text(path: Path, progress: Progress | None = None) -> Iterator[str]:
    pending, blank = "", True
    for block in decode(path, progress):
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


def decode(path: Path, progress: Progress | None = None) -> Iterator[str]:
    """UTF-8, or what a byte-order mark says. The mark is dropped and lines end in `\\n`."""
    blocks = _read_blocks(path, progress)
    head = next(blocks)
    encoding = next((name for marks, name in _MARKS if head.startswith(marks)), "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line = 1
    for data in itertools.chain([head], blocks):
        try:
            block = decoder.decode(data, final=not data)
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
        if block:
            yield block


def _read_blocks(path: Path, progress: Progress | None) -> Iterator[bytes]:
    """The file's bytes, unpacked if it is gzipped. The last block is empty."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(3).startswith(GZIP) else raw
            done = 0
            while data := file.read(BLOCK_BYTES):
                if progress:
                    progress(raw.tell() - done)
                done = raw.tell()
                yield data
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"cannot read the data: {error}",
            at=Location(str(path)),
            help="it may be cut short or damaged; fetch or write it again",
        ) from None
    yield b""
