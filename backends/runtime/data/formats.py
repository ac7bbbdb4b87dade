"""Finds data files, tells their formats apart, and maps those that hold tokens."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import UsageError
from .loss_mask import LossMask
from .mapping import damaged, map_bytes, unreadable
from .megatron import Index

DTYPES: dict[str, np.dtype] = {".bin": np.dtype("<u2"), ".u32": np.dtype("<u4")}
"""For token files with no header and no index, the suffix gives the type."""

_LLM_C = {20240520: (1, DTYPES[".bin"]), 20240801: (7, DTYPES[".u32"])}
"""The version and the type that go with each magic number."""
_LLM_C_HEADER = 1024

_OTHER_FORMATS = [
    # name, suffixes, first bytes
    ("a Megatron index under another name", (), (b"MMIDIDX\0", b"TNTIDX\0\0")),
    ("a NumPy array", (".npy", ".npz"), (b"\x93NUMPY",)),
    ("an Arrow file", (".arrow",), (b"ARROW1\0\0",)),
    ("a table", (".csv", ".tsv"), ()),
    ("a PDF document", (".pdf",), (b"%PDF-1", b"%PDF-2")),
    ("compressed, and not with gzip", (".zst", ".xz", ".bz2"), (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")),
    ("a zip archive or a saved tensor", (".zip", ".pt"), (b"PK\x03\x04",)),
]
GZIP, PARQUET = b"\x1f\x8b\x08", b"PAR1\x15"


@dataclass(frozen=True, eq=False)
class TokenFile:
    path: Path
    tokens: np.ndarray
    index: Index | None = None
    mask: LossMask | None = None
    separator_leads: bool = False
    """llm.c puts the end-of-text token before each document; the others, after."""


def find_files(name: str) -> list[Path]:
    """The files that a path, a Megatron prefix or a pattern names. A pair is named by its .bin."""
    path = Path(name)
    if not path.is_file() and os.path.isfile(f"{name}.idx"):
        return [Path(f"{name}.bin")]
    found = [path]
    if not path.exists():
        root = next(folder for folder in path.parents if folder.is_dir())  # taken as it is spelt
        if glob.has_magic(pattern := str(path.relative_to(root))):
            matches = (root / match for match in glob.glob(pattern, root_dir=root, recursive=True))
            prefixes = (root / match for match in glob.glob(f"{pattern}.idx", root_dir=root))
            found = sorted(match for match in matches if match.is_file()) or sorted(prefixes)
    if not found:
        raise UsageError("no file matches the pattern", at=name, help="check its folder")
    tokens = (f.with_suffix(".bin") if f.suffix in (".idx", ".mask") else f for f in found)
    return list(dict.fromkeys(tokens))


def read_head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise unreadable(path, error) from None


def is_token_file(path: Path) -> bool:
    """Whether `path` holds tokens rather than text. Refuses what is missing, empty or neither."""
    if not (head := read_head(path)):
        raise UsageError("the data file is empty", at=str(path), help="check what wrote it")
    if _index_of(path) or _magic(head) in _LLM_C:
        return True
    for name, suffixes, magics in _OTHER_FORMATS:
        if path.suffix.lower() in suffixes or head.startswith(magics):
            raise unsupported_format(path, name)
    if path.suffix in DTYPES and head.startswith((GZIP, PARQUET)):
        raise unsupported_format(path, "gzip or Parquet under a token file's name")
    return path.suffix in DTYPES


def unsupported_format(path: Path, name: str) -> UsageError:
    return UsageError(
        f"`{path.name}` is {name}, which is not supported",
        at=str(path),
        help="give text, JSON Lines, Parquet, or token files of Megatron-LM, nanoGPT or llm.c",
    )


def open_tokens(path: Path) -> TokenFile:
    if not is_token_file(path):
        raise UsageError(
            f"`{path.name}` is not a token file",
            at=str(path),
            help="text is tokenised when the program is compiled; give it as data.path there",
        )
    data = map_bytes(path)
    if index := _index_of(path):
        return _open_megatron(path, data, Index(index))
    if path.with_suffix(".mask").exists():
        raise UsageError(
            f"`{path.name}` has a loss mask beside it, but no index",
            at=str(path.with_suffix(".idx")),
            help="copy the .bin, the .idx and the .mask together",
        )
    if _magic(data[:4].tobytes()) in _LLM_C:
        return _open_llm_c(path, data)
    return _open_bare(path, data)


def _index_of(path: Path) -> Path | None:
    names = (path.with_suffix(".idx"), Path(f"{path}.idx")) if path.suffix in DTYPES else ()
    return next((name for name in names if name.is_file()), None)


def _magic(head: bytes) -> int:
    return int.from_bytes(head[:4], "little")


def _open_megatron(path: Path, data: np.ndarray, index: Index) -> TokenFile:
    if len(data) != (size := index.tokens * index.dtype.itemsize):
        raise damaged(path, f"the file has {len(data):,} bytes, but its index describes {size:,}")
    tokens, mask = data.view(index.dtype), path.with_suffix(".mask")
    return TokenFile(path, tokens, index, LossMask(mask, tokens) if mask.exists() else None)


def _open_llm_c(path: Path, data: np.ndarray) -> TokenFile:
    if len(data) <= _LLM_C_HEADER:
        raise damaged(path, "the llm.c file has no tokens after its header")
    magic, version, count = data[:12].view("<u4").tolist()
    known, dtype = _LLM_C[magic]
    if version != known:
        raise unsupported_format(path, f"an llm.c token file of version {version}")
    if len(data) != (size := _LLM_C_HEADER + count * dtype.itemsize):
        raise damaged(path, f"the llm.c file has {len(data):,} bytes, but should have {size:,}")
    return TokenFile(path, data[_LLM_C_HEADER:].view(dtype), separator_leads=True)


def _open_bare(path: Path, data: np.ndarray) -> TokenFile:
    dtype = DTYPES[path.suffix]
    if len(data) % dtype.itemsize:
        raise damaged(
            path,
            f"the file has {len(data):,} bytes, which is no whole number of {dtype.name} tokens",
        )
    tokens = data.view(dtype)
    # Wider integers, read in halves, have a tiny number in every other place.
    low, high = tokens[0:4096:2], tokens[1:4096:2]
    if high.max(initial=0) < 4 and len(np.unique(low)) > 16:
        raise UsageError(
            f"the file seems to hold integers wider than {dtype.name}",
            at=str(path),
            help="put its Megatron .idx beside it, or give uint32 tokens the suffix .u32",
        )
    return TokenFile(path, tokens)
