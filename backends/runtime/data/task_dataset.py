"""The user's Dataset of tokens, as the samples of `masked_lm` and `seq2seq`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from .dataset import Items, as_mapping, as_rows, check_vocabulary
from .makers import Maker, Named
from .source import IGNORED, Key

_ITEMS = (
    "return a text's tokens, a pair (inputs, labels), "
    "or a mapping with `input_ids` and maybe `attention_mask` and `labels`"
)


class TaskDataset(Items):
    """An item with labels is taken as it is. In one without, tokens are hidden."""

    def __init__(
        self,
        folder: Path,
        arguments: Mapping[str, Any],
        key: str,
        maker: Maker,
        *,
        vocab: int,
        truncates: bool,
    ) -> None:
        self._maker, self._vocab, self._truncates = maker, vocab, truncates
        self.seq_len = maker.seq_len
        self.hides = False
        """Whether an item that was read had no labels."""
        super().__init__(folder, arguments, key)

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-{self._maker.fingerprint()}"

    def visit(self, index: int, key: Key) -> Named:
        sample = super().visit(index, key)
        assert isinstance(sample, Mapping)
        ids = sample["ids"].numpy()
        if "labels" in sample:
            return self._maker.from_pair(ids, sample["labels"].numpy())
        if not self.hides:
            self._maker.check_corruption()
            self.hides = True
        return self._maker.from_text(ids, np.ones(len(ids), bool), (*key, index))

    def _contents(self, sample: Named) -> bytes:
        return b"".join(row.numpy().tobytes() for row in sample.values())

    def _sample(self, item: Any, place: str) -> Named:
        maker = self._maker
        try:
            ids, labels = _ids_and_labels(item, maker.is_aligned)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot use {place}: {error}", at=self._key, help=_ITEMS) from None
        check_vocabulary(ids, labels, self._vocab, place)
        if labels is None:
            text = ids[maker.is_text(ids)]
            self._check_length(place, len(text) + maker.seq_len - maker.text_len)
            return {"ids": torch.from_numpy(text[: maker.text_len])}
        self._check_length(place, len(ids), len(labels))
        ids, labels = maker.cut(ids, maker.seq_len), maker.cut(labels, maker.target_len)
        return {"ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}

    def _check_length(self, place: str, inputs: int, labels: int = 0) -> None:
        for length, noun, most, key in (
            (inputs, "tokens with its markers", self._maker.seq_len, "train.seq_len"),
            (labels, "labels", self._maker.target_len, "train.decoder_seq_len"),
        ):
            if length > most and not self._truncates:
                raise UsageError(
                    f"{place} has {length:,} {noun}, but {key} is {most:,}",
                    at=self._key,
                    help="set data.overlong=truncate, or return shorter items",
                )


def _ids_and_labels(item: Any, is_aligned: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Without their padding."""
    if isinstance(item, tuple | list) and len(item) in (1, 2) and np.ndim(item[0]):
        item = dict(zip(("input_ids", "labels"), item, strict=False))
    item = as_mapping(item)
    if "decoder_input_ids" in item:
        raise ValueError("it has `decoder_input_ids`, but these are made from its `labels`")
    if np.any(np.asarray(item.get("token_type_ids", 0))):
        raise ValueError("it has a second token type, which only model.task=custom passes on")
    (ids,) = as_rows(item["input_ids"])
    real = as_rows(ids, item.get("attention_mask", np.ones_like(ids)))[1] != 0
    if "labels" not in item:
        return ids[real], None
    if is_aligned:
        return ids[real], as_rows(ids, item["labels"])[1][real]
    (labels,) = as_rows(item["labels"])
    return ids[real], labels[: len(np.trim_zeros(labels != IGNORED, "b"))]
