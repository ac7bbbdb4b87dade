"""Which samples each step trains on. The order depends on the seed, never on the layout."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from ..errors import Problem
from ..mesh import Mesh
from .batch import Batch, Staged, named, stacked, staged
from .source import IGNORED, Example, Sample, Source, padding_like


class Loader:
    """Deals the corpus out, step by step and epoch after epoch.

    All ranks must ask for a batch together, since making one may take a collective.
    """

    def __init__(self, mesh: Mesh, corpus: Source, settings: Mapping[str, Any]) -> None:
        self.corpus = corpus
        self.position = 0
        """Samples that all ranks have taken so far."""
        self.has_held_out = corpus.held_out is not None
        self._mesh = mesh
        self._settings = settings
        self._train = settings["train"]
        self._ahead: dict[int, Staged] = {}
        """By its position, so that a rollback passes it by."""

    def batch(self, step: int) -> Batch:
        """The batch at `position`."""
        ahead, self._ahead = self._ahead, {}
        with self._reading(self.corpus):
            fields = ahead[self.position] if self.position in ahead else self._draw(self.position)
        return self._batch(fields, step, self.corpus.masked)

    def prefetch(self) -> None:
        """Read the batch after this one into pinned memory, while a GPU works through its queue."""
        if self._mesh.device.type == "cuda":
            position = self.position + self._train["global_batch"]
            with suppress(Problem):  # `batch` meets it again, in its own step and on all ranks
                self._ahead = {position: self._draw(position)}

    def advance(self) -> None:
        self.position += self._train["global_batch"]

    def held_out(self) -> Iterator[Batch]:
        """The same first `eval.batches` batches each time. Padding fills the last one."""
        if (source := self.corpus.held_out) is None:
            return

        def example(index: int) -> Sample:
            return (
                source.example(index) if index < source.samples else padding_like(source.example(0))
            )

        size = self._train["global_batch"]
        for first in range(0, source.samples, size)[: self._settings["eval"]["batches"]]:
            masked = source.masked or first + size > source.samples
            with self._reading(source):
                fields = self._read(source, first, example)
            yield self._batch(fields, 0, masked)

    def _reading(self, source: Source) -> AbstractContextManager[None]:
        """In data that was not scanned, one rank alone may meet a bad token."""
        return nullcontext() if source.scanned else self._mesh.together()

    def _draw(self, position: int) -> Staged:
        key, shuffle = (self._train["seed"],), self._settings["data"]["shuffle"]
        return self._read(self.corpus, position, lambda at: self.corpus.draw(at, key, shuffle))

    def _read(self, source: Source, first: int, example: Callable[[int], Sample]) -> Staged:
        """This rank's fields. Micro-batches go to the data-parallel ranks in turn."""
        dp, train = self._mesh["dp"], self._train
        with_documents = self._settings["data"].get("mask_documents", False)
        mine = np.arange(train["global_batch"]).reshape(-1, dp.size, train["micro_batch"])
        mine = mine[:, dp.index]
        examples: list[Any] = [example(first + int(offset)) for offset in mine.flat]
        if not isinstance(examples[0], Example):
            return stacked(examples, train["micro_batch"], self._mesh.device)
        rows = np.stack([each.fields(source.seq_len, with_documents) for each in examples], axis=1)
        rows = rows.reshape(len(rows), *mine.shape, source.seq_len)
        return staged(torch.from_numpy(rows), self._mesh.device)

    def _batch(self, fields: Staged, step: int, masked: bool) -> Batch:
        mesh, counted = self._mesh, None
        if masked:
            counted = int(torch.count_nonzero(named(fields)["targets"] != IGNORED))
        if masked and mesh["dp"].size > 1:
            total = torch.tensor([counted], device=mesh.device)
            mesh.sum(total)
            counted = int(total.item()) // (mesh.size // mesh["dp"].size)
        return Batch(mesh, fields, seed=self._train["seed"], step=step, counted=counted)


def count_steps(train: Mapping[str, Any], corpus: Source) -> int:
    """The run's length, from `train.epochs` where that is set."""
    if train["epochs"] is None:
        return train["steps"]
    return math.ceil(train["epochs"] * corpus.samples / train["global_batch"])
