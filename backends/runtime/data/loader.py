"""Which samples each step trains on. The order depends on the seed, never on the layout."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..mesh import Mesh
from ..seeds import Seeds, derive
from .tokens import Corpus


@dataclass(frozen=True)
class MicroBatch:
    index: int
    ids: Tensor
    targets: Tensor
    key: tuple[int, int, int]
    """The seed, the step, and this micro-batch's number among those of all ranks."""

    def seeds(self, call: int) -> Seeds:
        return Seeds(self.ids.device, (*self.key, call))


class Batch:
    """One rank's part of a step, from host `tokens` of [micro-batches, samples, seq_len + 1]."""

    def __init__(self, mesh: Mesh, tokens: Tensor, *, seed: int, step: int) -> None:
        dp = mesh["dp"]
        count, samples, length = tokens.shape
        # The allocator for pinned memory reuses a block only once its copy has finished.
        pinned = mesh.device.type == "cuda"
        staged = torch.empty((2, count, samples, length - 1), dtype=torch.int64, pin_memory=pinned)
        staged[0].copy_(tokens[..., :-1])
        staged[1].copy_(tokens[..., 1:])
        ids, targets = staged.to(mesh.device, non_blocking=pinned)
        self._micro_batches = [
            MicroBatch(index, ids[index], targets[index], (seed, step, index * dp.size + dp.index))
            for index in range(count)
        ]
        self.tokens = dp.size * targets.numel()
        """The step's target tokens over all ranks."""
        self.loss_scale = 1 / self.tokens

    def __getitem__(self, index: int) -> MicroBatch:
        return self._micro_batches[index]

    def __len__(self) -> int:
        return len(self._micro_batches)


class Loader:
    """Deals the corpus out, step by step and epoch after epoch."""

    def __init__(self, mesh: Mesh, corpus: Corpus, settings: Mapping[str, Any]) -> None:
        self.corpus = corpus
        self.position = 0
        """Samples that all ranks have taken so far."""
        self._mesh = mesh
        self._train = settings["train"]
        self._shuffle = settings["data"]["shuffle"]

    def batch(self, step: int) -> Batch:
        """The batch at `position`. Micro-batches go to the data-parallel ranks in turn."""
        dp, train = self._mesh["dp"], self._train
        positions = self.position + np.arange(train["global_batch"], dtype=np.int64)
        mine = positions.reshape(-1, dp.size, train["micro_batch"])[:, dp.index]
        # In a corpus that was too large to scan, one rank alone may meet a bad token.
        with nullcontext() if self.corpus.scanned else self._mesh.together():
            samples = [self.corpus.sample(self._index(int(position))) for position in mine.flat]
        tokens = torch.from_numpy(np.stack(samples).reshape(*mine.shape, -1))
        return Batch(self._mesh, tokens, seed=train["seed"], step=step)

    def advance(self) -> None:
        self.position += self._train["global_batch"]

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, self.corpus.samples)
        if self._shuffle:
            return permute(index, self.corpus.samples, derive(self._train["seed"], "epoch", epoch))
        return index


def permute(index: int, size: int, key: int) -> int:
    """Element `index` of a random permutation of `range(size)`, in constant memory.

    A Feistel network permutes the numbers of an even count of bits; applying it until the result
    is below `size` permutes those.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            left, right = right, left ^ (derive(key, turn, right) & mask)
        index = left << bits | right
        if index < size:
            return index


def open_corpus(program: Path, settings: Mapping[str, Any], vocab: int) -> Corpus:
    """Map the token files. Those that the compiler wrote are named relative to the program."""
    paths = [program / name for name in settings["data"]["prepared"]["files"]]
    return Corpus(paths, vocab=vocab, seq_len=settings["train"]["seq_len"])


def count_steps(train: Mapping[str, Any], corpus: Corpus) -> int:
    """The run's length, from `train.epochs` where that is set."""
    if train["epochs"] is None:
        return train["steps"]
    return math.ceil(train["epochs"] * corpus.samples / train["global_batch"])
