"""Token files as the samples of `masked_lm` and `seq2seq`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .documents import Documents
from .formats import open_tokens
from .makers import Maker, Named, Seq2Seq
from .source import Key, Source
from .tokens import Corpus

_WHOLE = 2**40
"""A sample of this length holds any document."""


class Corrupted(Source):
    """A corpus whose tokens are hidden anew in each epoch. Held out, they are always the same."""

    masked = True

    def __init__(self, corpus: Corpus, maker: Maker) -> None:
        self._corpus, self._maker = corpus, maker
        self.seq_len, self.samples, self.scanned = maker.seq_len, corpus.samples, corpus.scanned

    def example(self, index: int) -> Named:
        return self.visit(index, ())

    def visit(self, index: int, key: Key) -> Named:
        corpus, maker = self._corpus, self._maker
        if isinstance(corpus, Pairs):
            return corpus.pair(index)
        return maker.from_text(corpus.sample(index), corpus.counts(index), (*key, index))

    def fingerprint(self) -> str:
        return f"{self._corpus.fingerprint()}-{self._maker.fingerprint()}"


class Pairs(Documents):
    """Each document is a source, whose tokens do not count in the loss, and then its target."""

    def __init__(self, paths: Sequence[Path], maker: Seq2Seq, **options: Any) -> None:
        options |= {"seq_len": _WHOLE, "overlap": 0}
        super().__init__(paths, pack=False, overlong="truncate", **options)
        self.maker = maker
        self.scanned = False  # A document may turn out to be no pair.

    def pair(self, index: int) -> Named:
        tokens, counts, maker = self.sample(index), self.counts(index), self.maker
        first = int(counts.argmax())
        if not first or not counts[first:].all():
            raise not_a_pair(index, self._spans(index)[0].file.path)
        source, target = tokens[:first], tokens[first:]
        return maker.from_pair(
            maker.cut(source, maker.seq_len), maker.cut(target, maker.target_len)
        )


def holds_pairs(paths: Sequence[Path], overlong: str | None) -> bool:
    """Whether files for `seq2seq` have loss masks. Those without are text to be corrupted."""
    texts = [path for path in paths if not open_tokens(path).mask]
    if len(texts) not in (0, len(paths)):
        raise UsageError(
            "this file is text, but others of the data are pairs of source and target",
            at=str(texts[0]),
            help="blend the two kinds, as items of data.path with data.weights",
        )
    if not texts and overlong == "drop":
        message = "pairs that are too long are truncated, and cannot be dropped"
        raise UsageError(message, at="data.overlong", help="set data.overlong=truncate")
    return not texts


def not_a_pair(document: int, path: Path) -> UsageError:
    return UsageError(
        f"document {document + 1:,} is not a source followed by its target",
        at=str(path),
        note="with model.task=seq2seq, a file holds either pairs or plain text",
        help="give each record a `source` and a `target`, or move the others to another file",
    )
