"""The text of a file to import."""

import os
from pathlib import Path

from shardwright.compiler.config.nodes import shown
from shardwright.compiler.config.yaml_file import read_text
from shardwright.ir.diagnostics import Location, UserError

MAX_BYTES = 2**20
_LONGEST_EXCERPT = 200


def read_source(path: Path) -> str:
    if os.path.isfile(path) and path.stat().st_size > MAX_BYTES:
        message = f"{shown(path)} is larger than {MAX_BYTES // 2**20} MiB"
        raise UserError(message, help="name a DeepSpeed config or a Megatron-LM launch script")
    text = read_text(path).replace("\xa0", " ")
    if "\0" in text:
        at = place_of(text, path, text.index("\0"))
        raise UserError(
            "the file is not text", at=Location(at.file, at.line), help="save it as UTF-8"
        )
    return text


def place_of(text: str, path: Path, position: int) -> Location:
    position = min(position, len(text.rstrip()))
    start = text.rfind("\n", 0, position) + 1
    line = text[start : start + _LONGEST_EXCERPT].partition("\n")[0].replace("\t", " ")
    column = position - start + 1
    number = text.count("\n", 0, start) + 1
    return Location(shown(path), number, line, column if column <= _LONGEST_EXCERPT else 0)
