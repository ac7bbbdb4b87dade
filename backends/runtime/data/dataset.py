"""The user's own map-style torch Dataset, one item to a sample."""

import hashlib
import pkgutil
import random
import sys
import traceback
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from ..seeds import derive
from .source import IGNORED, Example, Key, Sample, Source
from .tokens import beyond_vocabulary

FOLDER = "dataset"
"""Where a program keeps its copy of the user's modules."""
KEY = "data.dataset"
_ITEMS = "return tokens, a pair (inputs, targets), or a mapping with `input_ids` and maybe `labels`"


class Items(Source):
    """Constructs the Dataset that `arguments` describe, from the modules in `folder`.

    `key` is the setting that has them.
    """

    scanned, masked = False, True

    def __init__(self, folder: Path, arguments: Mapping[str, Any], key: str) -> None:
        self._folder, self._key, self.name = folder, key, arguments["_target_"]
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        with self._running(f"cannot construct `{self.name}`", "construction"):
            self._items = _construct(arguments)
            is_indexed = hasattr(self._items, "__len__") and hasattr(self._items, "__getitem__")
            is_indexed &= not isinstance(self._items, torch.utils.data.IterableDataset)
            self.samples = len(self._items) if is_indexed else 0
        if not self.samples:
            raise UsageError(
                f"`{self.name}` " + ("is empty" if is_indexed else "cannot be read by index"),
                at=self._key,
                note="every layout, and a resumed run, finds its samples by their numbers",
                help="give it `__len__` and `__getitem__`, and at least one item",
            )
        digest = hashlib.sha256()
        for index in sorted({self.samples * part // 8 for part in range(8)}):
            digest.update(self._contents(self.example(index)))
        self._fingerprint = f"dataset-{self.samples}-{digest.hexdigest()[:16]}"

    @abstractmethod
    def _sample(self, item: Any, place: str) -> Sample:
        """Check and convert an item. `place` names it in errors."""

    @abstractmethod
    def _contents(self, sample: Any) -> bytes: ...

    def fingerprint(self) -> str:
        return self._fingerprint

    def example(self, index: int) -> Sample:
        return self.visit(index, ())

    def visit(self, index: int, key: Key) -> Sample:
        place = f"item {index} of `{self.name}`"
        with self._running(f"cannot read {place}", *key, index):
            item = self._items[index]
        return self._sample(item, place)

    @contextmanager
    def _running(self, failure: str, *key: int | str) -> Iterator[None]:
        """The user's code draws the same random numbers on every rank, and disturbs no others."""
        seed, states = derive("dataset", *key), (random.getstate(), np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                yield
        except Exception as error:  # Whatever it raises, the other ranks must hear of it.
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [f for f in frames if Path(f.filename).is_relative_to(self._folder)]
            raise UsageError(
                f"{failure}: {type(error).__name__}: {error}",
                at=f"{theirs[-1].filename}:{theirs[-1].lineno}" if theirs else self._key,
                note="it runs from a copy of its Python files; give it other files as arguments"
                if isinstance(error, FileNotFoundError)
                else None,
            ) from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


class UserDataset(Items):
    """Its items are tokens."""

    def __init__(
        self, program: Path, data: Mapping[str, Any], *, vocab: int, seq_len: int, key: str = KEY
    ) -> None:
        self.vocab, self.seq_len, self._data = vocab, seq_len, data
        if data["mask_documents"] and data["end_of_text"] is None:
            name = data["dataset"]["_target_"]
            raise UsageError(
                f"data.mask_documents cannot tell where the documents of `{name}` end",
                at=key,
                help="set data.end_of_text to the token between them",
            )
        super().__init__(program / FOLDER, data["dataset"], key)

    def _contents(self, sample: Example) -> bytes:
        return sample.fields(self.seq_len, False).tobytes()

    def _sample(self, item: Any, place: str) -> Example:
        try:
            ids, targets = _inputs_and_targets(item)
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot use {place}: {error}", at=self._key, help=_ITEMS) from None
        if len(ids) > self.seq_len and self._data["overlong"] != "truncate":
            raise UsageError(
                f"{place} has {len(ids):,} targets, but train.seq_len is {self.seq_len:,}",
                at=self._key,
                help="set data.overlong=truncate, or return shorter items",
            )
        ids, targets = ids[: self.seq_len], targets[: self.seq_len]
        check_vocabulary(ids, targets, self.vocab, place)
        return Example(ids, targets, np.roll(ids == self._data["end_of_text"], 1))


def _construct(value: Any) -> Any:
    """A mapping with `_target_` is a call, with `_args_` and its other keys as the arguments."""
    if isinstance(value, list):
        return [_construct(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    arguments = {key: _construct(each) for key, each in value.items()}
    if "_target_" not in arguments:
        return arguments
    target = pkgutil.resolve_name(arguments.pop("_target_"))
    return target(*arguments.pop("_args_", ()), **arguments)


def _inputs_and_targets(item: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(item, tuple | list) and len(item) == 1 and np.ndim(item[0]):
        item = item[0]  # as TensorDataset gives it
    if isinstance(item, tuple | list) and len(item) == 2 and np.ndim(item[0]):
        ids, targets = as_rows(*item)
        return ids, targets
    item = as_mapping(item)
    # As in transformers, labels line up with the ids, and the attention mask marks padding.
    ids, labels = as_rows(item["input_ids"], item.get("labels", item["input_ids"]))
    if "attention_mask" in item:
        real = as_rows(ids, item["attention_mask"])[1] != 0
        ids, labels = ids[real], labels[real]
    return ids[:-1], labels[1:]


def as_mapping(item: Any) -> Mapping[str, Any]:
    """Bare tokens are the `input_ids`."""
    if not isinstance(item, Mapping):
        return {"input_ids": item}
    if "input_ids" not in item:
        raise ValueError("it has no `input_ids`")
    return item


def check_vocabulary(ids: np.ndarray, labels: np.ndarray | None, vocab: int, place: str) -> None:
    for tokens in [ids] if labels is None else [ids, np.where(labels == IGNORED, 0, labels)]:
        if ((tokens < 0) | (tokens >= vocab)).any():
            raise beyond_vocabulary(tokens, 0, vocab, place)


def as_rows(*parts: Any) -> list[np.ndarray]:
    """Rows of tokens, of one length."""
    rows = [row.numpy() if torch.is_tensor(row) else np.asarray(row) for row in parts]
    for row in rows:
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iub"):
            raise ValueError(f"it holds {row.dtype.name} of shape {list(row.shape)}, not tokens")
        if len(row) != len(rows[0]):
            raise ValueError(f"its parts have {len(rows[0])} and {len(row)} tokens")
    return [row.astype(np.int64) for row in rows]
