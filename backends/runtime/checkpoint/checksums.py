"""checksums.json: a CRC-32 for each stored box and each other file of a checkpoint."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .files import write_file

CHECKSUMS = "checksums.json"


class Span(NamedTuple):
    """Some bytes of one of a checkpoint's files."""

    file: str
    offset: int
    length: int


Checksums = Mapping[Span, int]


class DamagedFile(ValueError):
    def __init__(self, message: str, file: str = "") -> None:
        super().__init__(message)
        self.file = file


def write_summed(path: Path, content: bytes) -> dict[Span, int]:
    write_file(path, content)
    return {Span(path.name, 0, len(content)): zlib.crc32(content)}


def write_checksums(folder: Path, checksums: Checksums) -> None:
    rows = [[*span, checksum] for span, checksum in checksums.items()]
    write_file(folder / CHECKSUMS, json.dumps({"crc32": rows}).encode())


def read_checksums(folder: Path) -> Checksums:
    rows = json.loads((folder / CHECKSUMS).read_bytes())["crc32"]
    return {Span(file, offset, length): checksum for file, offset, length, checksum in rows}


def read_span(folder: Path, span: Span) -> bytes:
    with (folder / span.file).open("rb") as file:
        file.seek(span.offset)
        return file.read(span.length)


def is_intact(folder: Path, span: Span, checksums: Checksums | None) -> bool:
    """Format 1 has no `checksums`, but each of its boxes is a zip archive, which has its own."""
    content = read_span(folder, span)
    if checksums is not None:
        return zlib.crc32(content) == checksums.get(span)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return archive.testzip() is None
