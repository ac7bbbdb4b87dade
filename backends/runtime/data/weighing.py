"""Batches for a model that returns its own mean loss. Each micro-batch gets its weight.

The weights are known before the step, so every backward starts from its final scale.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..mesh import Mesh
from .batch import Batch, MicroBatch, Staged, named
from .loader import Loader
from .source import Sample, Source

WEIGHT = "weight of the loss"
"""The field that holds it."""

_HOST = torch.device("cpu")


class WeighingLoader(Loader):
    def __init__(
        self,
        mesh: Mesh,
        corpus: Source,
        settings: Mapping[str, Any],
        loss_weight: Callable[[MicroBatch, torch.device], Tensor],
    ) -> None:
        super().__init__(mesh, corpus, settings)
        self._loss_weight = loss_weight

    def held_out(self) -> Iterator[Batch]:
        """Each of the samples counts once, wherever the micro-batches end."""
        if (source := self.corpus.held_out) is None:
            return
        size, dp = self._train["micro_batch"], self._mesh["dp"]
        batch = self._train["global_batch"]
        samples = min(source.samples, self._settings["eval"]["batches"] * batch)
        groups = list(whole_groups(samples, size))
        idle = -len(groups) % (batch // size)
        shares = torch.tensor([len(group) / size for group in groups] + [0.0] * idle)
        groups += [range(1)] * idle

        def example(position: int) -> Sample:
            group = groups[position // size]
            return source.example(group[position % len(group)])

        for number, mine in enumerate(shares.view(-1, batch // size // dp.size, dp.size)):
            with self._reading(source):
                fields = self._read(source, number * batch, example)
            fields[WEIGHT] *= mine[:, dp.index]
            yield self._batch(fields, 0, True)

    def _read(
        self, source: Source, first: int, example: Callable[[int], Sample]
    ) -> dict[str, Tensor]:
        fields = named(super()._read(source, first, example))
        parts = zip(*fields.values(), strict=True)
        weights = [self._weigh(dict(zip(fields, part, strict=True))) for part in parts]
        return {WEIGHT: torch.tensor(weights, dtype=torch.float32), **fields}

    def _weigh(self, fields: Mapping[str, Tensor]) -> float:
        help = "a weight is a count of samples or targets, or a sum of their weights"
        try:
            weight = float(self._loss_weight(MicroBatch.of(fields, 0, (0, 0, 0)), _HOST))
        except (IndexError, RuntimeError) as error:
            message = f"cannot compute the weight of a micro-batch's loss: {error}"
            raise UsageError(message, at="data.dataset") from error
        if not 0 <= weight < math.inf:
            message = f"the model gives the loss of a micro-batch the weight {weight}"
            raise UsageError(message, at="data.dataset", help=help)
        return weight

    def _batch(self, fields: Staged, step: int, masked: bool) -> Batch:
        mesh, total = self._mesh, float(named(fields)[WEIGHT].sum(dtype=torch.float64))
        if mesh["dp"].size > 1:
            total = math.fsum(mesh.gather([total])[:, 0]) / (mesh.size // mesh["dp"].size)
        return Batch(
            mesh,
            fields,
            seed=self._train["seed"],
            step=step,
            counted=int(total) if total.is_integer() else total,
            unread=self._settings["data"]["prepared"]["unread"],
        )


def whole_groups(samples: int, size: int) -> Iterator[range]:
    """Runs of samples whose lengths divide `size`, so that repeating one fills a micro-batch.

    No sample can be masked in a loss that only the model knows, but repeats leave a mean as it is.
    """
    first = 0
    while first < samples:
        length = next(n for n in range(min(size, samples - first), 0, -1) if size % n == 0)
        yield range(first, first + length)
        first += length
