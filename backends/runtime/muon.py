"""Muon: a matrix's gradient is replaced by its orthogonalised momentum, as in `torch.optim.Muon`.

The momentum is sharded like any moment. Only the direction that follows from it travels, in bf16,
to the one rank that layout.json names for its matrix. The optimizer then descends as SGD does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .boxes import Box, find_boxes, local_shape
from .buckets import Bucket
from .flat import Share
from .layout import Entry
from .mesh import Mesh
from .model import Model
from .modes import is_muons
from .muon_lines import Copies, Line, Matrix, Runs, Shards, Slices, on_whole_matrices
from .stores import Part
from .syncs import sync
from .updates import Step

EPS = 1e-7
"""The least norm by which a direction is divided."""
RATE_RATIOS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
"""A matrix's rate over the optimizer's, for each `adjust_lr_fn`."""


def orthogonalise(matrix: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """The Newton-Schulz iteration. It magnifies rounding, so it rounds exactly where torch does."""
    a, b, c = coefficients
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=EPS)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


def as_descent(
    options: Mapping[str, Any], entry: Entry, rule: tuple[float, float]
) -> tuple[float, float]:
    """SGD's (lr_scale, weight_decay) for a matrix. Its shape scales the step but not the decay."""
    ratio = RATE_RATIOS[options["adjust_lr_fn"]](*entry["shape"][-2:])
    return rule[0] * ratio, rule[1] / ratio


class Muon:
    def __init__(self, mesh: Mesh, model: Model, options: Mapping[str, Any]) -> None:
        self.mesh, self.model, self.options = mesh, model, options
        self.momenta: dict[Share, Part] = {
            share: Part(model.tiers.zeros(bucket.optimizer_tier, length), slice(0, length))
            for bucket in model.buckets
            for share in bucket.shares
            if is_muons(share.entry)
            for length in [share.weights.span.stop - share.weights.span.start]
        }
        self._homes = {name: bucket for bucket in model.buckets for name in bucket.flat.spans}
        self._on_host = any(bucket.optimizer_tier != "none" for bucket in model.buckets)
        self._rounds: list[tuple[list[Line], Runs]] = []
        for planned in model.layout["stages"][mesh["pp"].index].get("muon", ()):
            lots = [[self._matrix(name, place) for name, place in lot] for lot in planned["lots"]]
            lines = self._lines(self._homes[lots[0][0].name])
            self._rounds.append(([lines[name] for name in planned["lines"]], lots))

    def replace_gradients(self, step: Step) -> None:
        """Advance the momenta, unless the step is skipped, and leave the updates in their place."""
        with sync("host optimizer") if self._on_host else nullcontext():
            self._advance(step)
            for lines, lots in self._rounds:
                self._take_round(lines, lots)

    def _advance(self, step: Step) -> None:
        decay, skipped = self.options["momentum"], step.skip.bool()
        rate = (1 - step.skip) * (1 - decay)
        for share, momentum in self.momenta.items():
            assert share.grads is not None
            with share.grads.open("r") as sums:  # Two stores on disk cannot be open at once.
                grads = sums.clone() if step.divisor is None else sums / step.divisor
            with momentum.open("rw") as mean:
                mean.lerp_(grads.masked_fill_(skipped, 0), rate)
                direction = grads.lerp_(mean, decay if self.options["nesterov"] else 1.0)
            with share.grads.open("w") as sums:
                sums.copy_(direction)

    def _take_round(self, lines: Sequence[Line], lots: Runs) -> None:
        parts = [part for matrix in chain(*lots) for part in self._pages(matrix)]
        lengths = [part.span.stop - part.span.start for part in parts]
        held = torch.empty(sum(lengths), dtype=torch.bfloat16, device=self.mesh.device)
        pairs = list(zip(parts, held.split(lengths), strict=True)) if parts else []
        for part, piece in pairs:
            with part.open("r") as direction:
                piece.copy_(direction)
        on_whole_matrices(lines, lots, held, self._orthogonalise)
        for part, piece in pairs:
            with part.open("w") as update:
                update.copy_(piece)

    def _orthogonalise(self, matrix: Matrix, values: Tensor) -> None:
        options = self.options
        values.copy_(orthogonalise(values, options["ns_coefficients"], options["ns_steps"]))

    def _pages(self, matrix: Matrix) -> Iterator[Part]:
        """What this rank owns of a matrix, in pieces that a store on disk can open."""
        owned, page, first = matrix.owned, self.model.tiers.page, matrix.owner * matrix.grads.size
        for start in owned[::page]:
            yield Part(matrix.grads, slice(start - first, min(start + page, owned.stop) - first))

    def _matrix(self, name: str, place: int) -> Matrix:
        entry, bucket, mesh = self.model.entries[name], self._homes[name], self.mesh
        places = {axis: (mesh[axis].index, mesh[axis].size) for axis in entry["shards"]}
        length = math.prod(local_shape(entry, places)[-2:])
        start = bucket.flat.spans[name].start + place * length
        assert bucket.owned_grads is not None
        return Matrix(
            name,
            place,
            shape=tuple(entry["shape"][-2:]),
            shards=_shards(entry, mesh["tp"].size, length),
            elements=range(start, start + length),
            owner=bucket.owners.index,
            grads=bucket.owned_grads,
        )

    def _lines(self, bucket: Bucket) -> dict[str, Line]:
        """Under the names that layout.json has for them."""
        return {
            "data copies": Copies(bucket.copies),
            "data slices": Slices(bucket.owners),
            "tp copies": Copies(self.mesh["tp"]),
            "tp shards": Shards(self.mesh["tp"]),
        }


def _shards(entry: Entry, ranks: int, length: int) -> list[list[Box]]:
    """Each tp rank's boxes in one matrix. There are none where tp splits a stack, or nothing."""
    tiling, stacked = entry["shards"].get("tp"), len(entry["shape"]) - 2
    if not tiling or tiling["dim"] < stacked:
        return []
    shards = {"tp": tiling | {"dim": tiling["dim"] - stacked}}
    matrix = {"shape": entry["shape"][-2:], "shards": shards}
    return [find_boxes(matrix, {"tp": (rank, ranks)}, range(length)) for rank in range(ranks)]
