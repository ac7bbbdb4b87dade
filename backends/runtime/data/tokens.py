"""Token files, memory-mapped and read as one stream."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UsageError

DTYPES: dict[str, np.dtype] = {".bin": np.dtype("<u2"), ".u32": np.dtype("<u4")}
"""Token files have no header: the suffix gives their type."""

SCAN_LIMIT = 2**28
"""Up to this many tokens are checked ahead of training; more are checked as they are read."""

_OTHER_FORMATS = [
    # name, suffixes, first bytes
    ("an llm.c token file", (), tuple(n.to_bytes(4, "little") for n in (20240520, 20240801))),
    ("a Megatron index", (".idx",), (b"MMIDIDX\0", b"TNTIDX\0\0")),
    ("a NumPy array", (".npy", ".npz"), (b"\x93NUMPY",)),
    ("a Parquet file", (".parquet",), (b"PAR1\x15",)),
    ("an Arrow file", (".arrow",), (b"ARROW1\0\0",)),
    ("JSON or JSON Lines", (".jsonl", ".ndjson", ".json"), ()),
    ("a table", (".csv", ".tsv"), ()),
    ("a PDF document", (".pdf",), (b"%PDF-1", b"%PDF-2")),
    ("compressed with gzip", (".gz",), (b"\x1f\x8b\x08",)),
    ("compressed", (".zst", ".xz", ".bz2"), (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0")),
    ("a zip archive or a saved tensor", (".zip", ".pt"), (b"PK\x03\x04",)),
]


class Corpus:
    """The tokens of some files, end to end, cut into samples that overlap by one token."""

    def __init__(self, paths: Sequence[Path], *, vocab: int, seq_len: int) -> None:
        self.paths = list(paths)
        self.vocab = vocab
        self.seq_len = seq_len
        self._files = [_map_tokens(path) for path in paths]
        self._starts = list(itertools.accumulate(map(len, self._files), initial=0))
        self.tokens = self._starts[-1]
        self.samples = (self.tokens - 1) // seq_len
        if self.samples == 0:
            raise too_little_data(self.tokens, seq_len, ", ".join(map(str, paths)))
        self.scanned = self.tokens <= SCAN_LIMIT
        if self.scanned:
            for file in range(len(self._files)):
                self._read_checked(file, 0, self.tokens)

    def sample(self, index: int) -> np.ndarray:
        """`seq_len + 1` tokens: the inputs and, shifted by one, their targets."""
        start = index * self.seq_len
        return self.read(start, start + self.seq_len + 1)

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            file = bisect.bisect_right(self._starts, start) - 1
            first = self._starts[file]
            parts.append(self._read_checked(file, start - first, stop - first))
            start += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64)

    def fingerprint(self) -> str:
        """Tells corpora apart by their length and 64 excerpts of each file, wherever they lie."""
        digest = hashlib.sha256()
        for tokens in self._files:
            for excerpt in range(64):
                start = len(tokens) * excerpt // 64
                digest.update(tokens[start : start + 4096].astype("<u4").tobytes())
        return f"{self.tokens}-{digest.hexdigest()[:16]}"

    def _read_checked(self, file: int, start: int, stop: int) -> np.ndarray:
        tokens = self._files[file][start:stop]
        if tokens.max() >= self.vocab:
            raise beyond_vocabulary(tokens, start, self.vocab, str(self.paths[file]))
        return tokens


def too_little_data(tokens: int, seq_len: int, at: str) -> UsageError:
    return UsageError(
        f"the data has {tokens:,} tokens, but one sample needs {seq_len + 1:,}",
        at=at,
        note=f"a sample is train.seq_len={seq_len} tokens and the one that follows them",
        help="give more data, or compile with a smaller train.seq_len",
    )


def beyond_vocabulary(tokens: np.ndarray, start: int, vocab: int, at: str) -> UsageError:
    """The error for the first bad one of `tokens`, which begin at position `start` of a file."""
    index = int(np.argmax(tokens >= vocab))
    return UsageError(
        f"token {tokens[index]} at position {start + index} is beyond the vocabulary of {vocab}",
        at=at,
        help="tokenise the data with the model's own tokenizer, or enlarge the model's vocabulary",
    )


def is_token_file(path: Path) -> bool:
    """Whether `path` holds tokens rather than text. Refuses what is missing, empty or neither."""
    for index in (path.with_name(path.name + ".idx"), path.with_name(path.stem + ".idx")):
        if index.is_file() and (path.suffix in DTYPES or not path.exists()):
            raise unsupported_format(path, f"part of a Megatron pair with `{index.name}`")
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise UsageError(
            f"cannot read the data: {error.strerror}",
            at=str(path),
            help="set data.path to a file, or to a list of files",
        ) from None
    if not head:
        raise UsageError("the data file is empty", at=str(path), help="check what wrote it")
    for name, suffixes, magics in _OTHER_FORMATS:
        if path.suffix.lower() in suffixes or head.startswith(magics):
            raise unsupported_format(path, name)
    return path.suffix in DTYPES


def unsupported_format(path: Path, name: str) -> UsageError:
    return UsageError(
        f"`{path.name}` is {name}, which is not supported",
        at=str(path),
        help="give plain text, or uint16 tokens in a .bin file with no header and no index",
    )


def _map_tokens(path: Path) -> np.ndarray:
    if not is_token_file(path):
        raise UsageError(
            f"`{path.name}` is not a token file",
            at=str(path),
            help="text is tokenised when the program is compiled; give it as data.path there",
        )
    dtype, size = DTYPES[path.suffix], path.stat().st_size
    if size % dtype.itemsize:
        raise UsageError(
            f"the file has {size:,} bytes, which is no whole number of {dtype.name} tokens",
            at=str(path),
            help="it was cut short or holds something else; write it again",
        )
    tokens = np.memmap(path, dtype=dtype, mode="r")
    # Wider integers, read in halves, have a tiny number in every other place.
    low, high = tokens[0:4096:2], tokens[1:4096:2]
    if len(np.unique(low)) > 16 and high.max() < 4:
        raise UsageError(
            f"the file seems to hold integers wider than {dtype.name}",
            at=str(path),
            help="write uint16 tokens to a .bin file, or uint32 tokens to a .u32 file",
        )
    return tokens
