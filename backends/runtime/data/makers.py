"""The samples of `masked_lm` and `seq2seq`, made from a text or from inputs and their targets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError, counted
from ..seeds import derive
from . import corruption
from .source import IGNORED, Key

Named = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Markers:
    """What the compiler learnt from the tokenizer."""

    vocab: int
    """A random replacement is a token below this."""
    masks: Sequence[int]
    """The mask token, or the sentinels in their order."""
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    """These two frame each sample."""
    special: Sequence[int] = ()
    """Never hidden."""
    pad: int = 0
    start: int = 0
    """The decoder's first input."""
    pieces: str | None = None
    """The program's file of the tokens that go on with a word."""


def decoder_length(train: Mapping[str, Any]) -> int:
    return train["decoder_seq_len"] or train["seq_len"]


class Maker(ABC):
    target_len: int
    longest_span: int
    """In words, unless `data.mask_span` says otherwise."""
    is_aligned: bool
    """Whether each target is for the input in its place."""

    def __init__(self, program: Path, settings: Mapping[str, Any]) -> None:
        data = settings["data"]
        self.markers = markers = Markers(**data["prepared"]["markers"])
        self.seq_len = self.target_len = settings["train"]["seq_len"]
        self.text_len = self.seq_len - len(markers.before) - len(markers.after)
        """How much of a text one sample takes."""
        if self.text_len < 1:
            message = f"train.seq_len={self.seq_len} has room for the tokenizer's markers alone"
            raise UsageError(message, at="train.seq_len", help="raise it")
        self._rate, self.longest_span = data["mask_rate"], data["mask_span"] or self.longest_span
        self._pieces = np.load(program / markers.pieces) if markers.pieces else np.zeros(0, int)

    def fingerprint(self) -> str:
        rules = asdict(self.markers), len(self._pieces), self._rate, self.longest_span
        return f"{type(self).__name__}-{derive(*map(str, rules), self.target_len):016x}"

    @abstractmethod
    def check_corruption(self) -> None:
        """Refuse settings under which `from_text` could not hide as much as they ask."""

    @abstractmethod
    def from_text(self, tokens: np.ndarray, counts: np.ndarray, key: Key) -> Named:
        """Hide some of the tokens that count. `key` decides which."""

    def from_pair(self, ids: np.ndarray, targets: np.ndarray) -> Named:
        """Both must fit."""
        return {
            "ids": _padded(ids, self.seq_len, self.markers.pad),
            # A row with no token at all would have nothing to attend to.
            "attention_mask": _padded(np.ones(max(len(ids), 1)), self.seq_len, 0),
            "targets": _padded(targets, self.target_len, IGNORED),
        }

    def cut(self, tokens: np.ndarray, length: int) -> np.ndarray:
        """A source or a target that is too long loses its end, but not its closing markers."""
        if len(tokens) <= length:
            return tokens
        closing = min(len(self.markers.after), length - 1)
        return np.concatenate([tokens[: length - closing], tokens[len(tokens) - closing :]])

    def is_text(self, tokens: np.ndarray) -> np.ndarray:
        """Records come with markers of their own. Between two, only the closing ones stay."""
        before, after = self.markers.before, self.markers.after
        kept = ~np.isin(tokens, [token for token in before if token not in after])
        kept[-1:] &= ~np.isin(tokens[-1:], after)
        return kept

    def _framed(self, tokens: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The text between the markers, and which of those tokens may be hidden."""
        before, after, kept = self.markers.before, self.markers.after, self.is_text(tokens)
        framed = np.concatenate([before, tokens[kept], after]).astype(np.int64)
        free = np.pad(counts[kept], (len(before), len(after)))
        return framed, free & ~np.isin(framed, self.markers.special)

    def _continues(self, tokens: np.ndarray) -> np.ndarray:
        return np.isin(tokens, self._pieces, kind="table")

    def _no_masks(self, what: str, note: str | None = None) -> UsageError:
        return UsageError(
            f"the tokenizer has no {what}, and the model's vocabulary has no room to spare",
            at="data.mask_token",
            note=note,
            help="set data.mask_token to a token that the data does not use",
        )


class MaskedLM(Maker):
    longest_span, is_aligned = 3, True

    def check_corruption(self) -> None:
        if not self.markers.masks:
            raise self._no_masks("mask token")

    def from_text(self, tokens: np.ndarray, counts: np.ndarray, key: Key) -> Named:
        random, chances = corruption.random_for(*key), corruption.short_spans(self.longest_span)
        tokens, free = self._framed(tokens, counts)
        hidden = corruption.choose_hidden(
            free, self._continues(tokens), self._rate, chances, random
        )
        mask, vocab = self.markers.masks[0], self.markers.vocab
        ids = corruption.with_masks(tokens, hidden, mask, vocab, random)
        return self.from_pair(ids, np.where(hidden, tokens, IGNORED))


class Seq2Seq(Maker):
    longest_span, is_aligned = 10, False

    def __init__(self, program: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(program, settings)
        self.target_len = decoder_length(settings["train"])
        self._chances = corruption.geometric_spans(self.longest_span)

    def check_corruption(self) -> None:
        if not (sentinels := len(self.markers.masks)):
            note = "they count down from data.mask_token; pairs of source and target need none"
            raise self._no_masks("sentinels such as <extra_id_0>", note)
        hidden = max(1, round(self._rate * self.text_len))
        spans = math.ceil(hidden / float(self._chances @ np.arange(1, len(self._chances) + 1)))
        note = f"a sample hides {counted(hidden, 'token')} in about {counted(spans, 'span')}"
        if (needed := hidden + spans + len(self.markers.after)) > self.target_len:
            raise UsageError(
                f"the decoder's {self.target_len} positions are too few for the hidden spans",
                at="train.decoder_seq_len",
                note=note,
                help=f"set train.decoder_seq_len={needed} or more, or lower data.mask_rate",
            )
        if spans > sentinels:
            raise UsageError(
                f"{counted(sentinels, 'sentinel')} are too few for the hidden spans",
                at="train.seq_len",
                note=note,
                help="lower train.seq_len or data.mask_rate",
            )

    def from_text(self, tokens: np.ndarray, counts: np.ndarray, key: Key) -> Named:
        random, markers = corruption.random_for(*key), self.markers
        tokens, free = self._framed(tokens, counts)
        limits = self.target_len - len(markers.after), len(markers.masks)
        hidden = corruption.choose_hidden(
            free, self._continues(tokens), self._rate, self._chances, random, *limits
        )
        ids, spans = corruption.with_sentinels(tokens, hidden, markers.masks)
        return self.from_pair(ids, np.concatenate([spans, markers.after]))

    def from_pair(self, ids: np.ndarray, targets: np.ndarray) -> Named:
        pad, start = self.markers.pad, self.markers.start
        shifted = np.concatenate([[start], np.where(targets == IGNORED, pad, targets)[:-1]])
        decoder = {"decoder_ids": _padded(shifted, self.target_len, pad)}
        return super().from_pair(ids, targets) | decoder


MAKERS: dict[str, type[Maker]] = {"masked_lm": MaskedLM, "seq2seq": Seq2Seq}


def maker_for(program: Path, settings: Mapping[str, Any]) -> Maker | None:
    kind = MAKERS.get(settings.get("model", {}).get("task"))
    return kind(program, settings) if kind else None


def _padded(values: np.ndarray, length: int, fill: int) -> Tensor:
    row = np.full(length, fill, np.int64)
    row[: len(values)] = values
    return torch.from_numpy(row)
