"""Token files, memory-mapped and read as one stream."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from .formats import DTYPES, TokenFile, is_token_file, open_tokens, unsupported_format
from .mapping import excerpts, read
from .source import IGNORED, Example, Source

__all__ = [
    "DTYPES",
    "SCAN_LIMIT",
    "Corpus",
    "beyond_vocabulary",
    "is_token_file",
    "too_little_data",
    "unsupported_format",
]

SCAN_LIMIT = 2**20
"""Up to this many tokens are checked at launch; more are checked as they are read."""
_SCAN_STEP = 2**22


class Span(NamedTuple):
    """Some consecutive tokens of a file."""

    file: TokenFile
    start: int
    stop: int


class Corpus(Source):
    """The tokens of some files, end to end, cut into samples that overlap by one token.

    With `overlap=0`, for tasks that predict no next token, the last sample may be short.
    With `documents`, samples say where those begin: by a file's index, or else by `end_of_text`.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        vocab: int,
        seq_len: int,
        documents: bool = False,
        end_of_text: int | None = None,
        overlap: int = 1,
    ) -> None:
        self.paths = list(paths)
        self.vocab = vocab
        self.seq_len, self.overlap, self.longest = seq_len, overlap, seq_len + overlap
        self.files = [open_tokens(path) for path in paths]
        self._documents, self._end_of_text = documents, end_of_text
        self._fingerprint: str | None = None
        self._starts = list(itertools.accumulate((len(f.tokens) for f in self.files), initial=0))
        self.tokens = self._starts[-1]
        self.masked = any(file.mask for file in self.files)
        bare = next((file.path for file in self.files if not file.index), None)
        if documents and end_of_text is None and bare:
            raise UsageError(
                f"data.mask_documents cannot tell where the documents of `{bare.name}` end",
                at=str(bare),
                help="set data.end_of_text to the token between them, such as 50256 for GPT-2",
            )
        self.samples = self._count_samples()
        self.scanned = self.tokens <= SCAN_LIMIT
        if self.scanned:
            self.scan(self.tokens)

    def scan(self, limit: int) -> None:
        """Check the first `limit` tokens against the vocabulary."""
        stop = min(limit, self.tokens)
        for start in range(0, stop, _SCAN_STEP):
            for span in self._stream(start, min(start + _SCAN_STEP, stop)):
                self._checked(span)

    def sample(self, index: int) -> np.ndarray:
        """Up to `seq_len + 1` tokens: the inputs and, shifted by one, their targets."""
        return self._join(self._spans(index))

    def counts(self, index: int) -> np.ndarray:
        """Whether each token of a sample counts in the loss."""
        return np.concatenate([self._counts(span) for span in self._spans(index)])

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._join(list(self._stream(start, stop)))

    def example(self, index: int) -> Example:
        spans = self._spans(index)
        tokens = self._join(spans)
        targets, begins = tokens[1:], np.zeros(len(tokens), bool)
        if self.masked:
            counts = np.concatenate([self._counts(span) for span in spans])
            targets = np.where(counts[1:], targets, IGNORED)
        if self._documents:
            begins = np.concatenate([self._begins(span) for span in spans])
        return Example(tokens[:-1], targets, begins[:-1])

    def fingerprint(self) -> str:
        """Tells corpora apart by their length and 64 excerpts of each file, wherever they lie."""
        if self._fingerprint is None:
            digest = hashlib.sha256()
            for file in self.files:
                digest.update(excerpts(file.tokens, 64, 4096))
                if file.mask:
                    digest.update(b"%d" % file.mask.counted + excerpts(file.mask.bits, 64, 512))
            self._fingerprint = f"{self.tokens}-{digest.hexdigest()[:16]}"
        return self._fingerprint

    def _count_samples(self) -> int:
        if not (samples := self._samples_in(self.tokens)):
            raise too_little_data(self.tokens, self.seq_len, ", ".join(map(str, self.paths)))
        return samples

    def _samples_in(self, tokens: int) -> int:
        return max(tokens - 1, 0) // self.seq_len if self.overlap else -(-tokens // self.seq_len)

    def _spans(self, index: int) -> list[Span]:
        start = index * self.seq_len
        return list(self._stream(start, min(start + self.longest, self.tokens)))

    def _stream(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            yield Span(self.files[number], start - first, end - first)
            start = end

    def _join(self, spans: list[Span]) -> np.ndarray:
        return np.concatenate([self._checked(span) for span in spans], dtype=np.int64)

    def _checked(self, span: Span) -> np.ndarray:
        tokens = read(span.file.tokens, span.start, span.stop)
        if int(tokens.max()) >= self.vocab or (tokens.dtype.kind == "i" and tokens.min() < 0):
            raise beyond_vocabulary(tokens, span.start, self.vocab, str(span.file.path))
        return tokens

    def _counts(self, span: Span) -> np.ndarray:
        file, start, stop = span
        return file.mask.counts(start, stop) if file.mask else np.ones(stop - start, bool)

    def _begins(self, span: Span) -> np.ndarray:
        file, start, stop = span
        begins = np.zeros(stop - start, bool)
        if file.index:
            begins[file.index.beginnings(start, stop) - start] = True
        elif file.separator_leads:
            begins[:] = read(file.tokens, start, stop) == self._end_of_text
        else:
            begins[1:] = read(file.tokens, start, stop - 1) == self._end_of_text
        begins[0] = True  # A span begins a sample, a file or a document.
        return begins


def too_little_data(tokens: int, seq_len: int, at: str) -> UsageError:
    return UsageError(
        f"the data has {tokens:,} tokens, but one sample needs {seq_len + 1:,}",
        at=at,
        note=f"a sample is train.seq_len={seq_len} tokens and the one that follows them",
        help="give more data, or compile with a smaller train.seq_len",
    )


def beyond_vocabulary(tokens: np.ndarray, start: int, vocab: int, at: str) -> UsageError:
    """The error for the first bad one of `tokens`, which begin at position `start` of a file."""
    index = int(np.argmax((tokens >= vocab) | (tokens < 0)))
    return UsageError(
        f"token {tokens[index]} at position {start + index} is beyond the vocabulary of {vocab}",
        at=at,
        help="tokenise the data with the model's own tokenizer, or enlarge the model's vocabulary",
    )
