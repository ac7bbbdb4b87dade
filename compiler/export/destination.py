"""The folder of an export, which appears whole and replaces only what an earlier one wrote."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.compiler.models.load import EXPORT_VERSION
from shardwright.ir.diagnostics import UserError

# The hash of each file of an export, by which a later one knows that it may replace them.
_RECORD = ".shardwright-export.json"


@contextmanager
def staged(dest: Path) -> Iterator[Path]:
    """A new folder that takes the place of `dest` once it is complete."""
    _check_replaceable(dest)
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{dest.name}-", dir=dest.parent) as work:
        new, old = Path(work, "new"), Path(work, "old")
        new.mkdir()
        yield new
        hashes = {name: _hash(new / name) for name in _files(new)}
        (new / _RECORD).write_bytes(to_json({"version": EXPORT_VERSION, "sha256": hashes}))
        _check_replaceable(dest)  # Again, since writing can take minutes.
        try:
            if dest.exists():
                dest.rename(old)
            new.rename(dest)
        finally:
            if old.exists() and not dest.exists():
                old.rename(dest)


def _check_replaceable(dest: Path) -> None:
    fix = "choose a new or empty folder"
    if not dest.exists():
        return
    if not dest.is_dir():
        raise UserError(f"{dest} is not a folder", help=fix)
    if dest == Path.cwd() or os.path.ismount(dest):
        raise UserError(
            f"an export replaces its folder, and {dest} is in use",
            help=f"name a folder inside it, such as {dest / 'export'}",
        )
    try:
        ours = dict(json.loads((dest / _RECORD).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        ours = {}
    for name in _files(dest):
        if name != _RECORD and (name not in ours or _hash(dest / name) != ours[name]):
            raise UserError(
                f"{dest} holds `{name}`, which an export did not write or which was changed since",
                help=fix,
            )


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
