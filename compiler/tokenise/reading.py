"""A user's file as a stream of jobs, each small enough to hand to a worker."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.backends.runtime.data.formats import PARQUET, read_head, unsupported_format
from shardwright.compiler.text import Progress, decode, read_text
from shardwright.compiler.tokenise.records import Recipe
from shardwright.ir.diagnostics import Location, UserError

_JSON = (".jsonl", ".ndjson", ".json")
_ROWS = 128


@dataclass(frozen=True)
class Piece:
    """A part of a text, which is one document. An empty last piece ends it."""

    text: str
    is_last: bool = False


@dataclass(frozen=True)
class Records:
    """Lines of JSON, or rows of a table, from number `first` on."""

    path: Path
    first: int
    records: Sequence[Any]

    def place(self, offset: int) -> Location:
        number = self.first + offset
        if isinstance(line := self.records[offset], str):
            return Location(str(self.path), number, line[:100] + "..." * (len(line) > 100))
        return Location(f"{self.path}, row {number}")


Job = Piece | Records


def holds_records(path: Path) -> bool:
    if _is_parquet(path):
        return True
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        raise unsupported_format(path, "a table")
    if suffix in (*_JSON, ".txt"):
        return suffix != ".txt"
    line = next((line for lines in _lines(decode(path)) for line in lines if line.strip()), "")
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_jobs(path: Path, recipe: Recipe, progress: Progress) -> Iterator[Job]:
    if not holds_records(path):
        yield from pieces(read_text(path, progress))
        return
    first = 1
    is_table = _is_parquet(path)
    for records in _rows(path, recipe, progress) if is_table else _lines(decode(path, progress)):
        yield Records(path, first, records)
        first += len(records)


def pieces(texts: Iterable[str]) -> Iterator[Piece]:
    yield from map(Piece, texts)
    yield Piece("", is_last=True)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or read_head(path).startswith(PARQUET)


def _lines(blocks: Iterable[str]) -> Iterator[list[str]]:
    pending: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")  # `splitlines` would also cut at what JSON strings hold.
        if lines:
            lines[0], pending = "".join([*pending, lines[0]]), []
            yield lines
        pending.append(rest)
    yield ["".join(pending)]


def _rows(path: Path, recipe: Recipe, progress: Progress) -> Iterator[list[dict[str, Any]]]:
    import pyarrow  # takes a while, and only Parquet needs it
    import pyarrow.parquet

    at = Location(str(path))
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            columns = [name for name in recipe.columns if name in names]
            if missing := recipe.missing(names):
                raise UserError(missing.message, at=at, note=missing.note, help=missing.help)
            bytes_per_row = path.stat().st_size / max(table.metadata.num_rows, 1)
            for batch in table.iter_batches(_ROWS, columns=columns, use_threads=False):
                progress(int(bytes_per_row * len(batch)))
                yield batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            "cannot read the file as Parquet",
            at=at,
            note=str(error).strip().partition("\n")[0],
            help="it was cut short or holds something else; fetch or write it again",
        ) from None
