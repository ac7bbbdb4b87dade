"""Muon's update, checked in two halves.

Its iteration runs in bf16, and magnifies a change in an input's last bit beyond any useful limit.
So the direction that enters it is compared with the plain model's, and the update with what
`torch.optim.Muon` makes of that very direction, in the rank itself and so with the same kernels.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.backends.runtime.boxes import find_boxes
from shardwright.compiler.check.messages import Piece

SEEN = ("directions", "unit steps")
"""What `check` can ask of a `Witness`."""


class Witness:
    """In a rank: the matrices that it has orthogonalised, as pieces of their parameters."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], dict[int, Piece]] = defaultdict(dict)

    def watch(self, orthogonalise: Callable[..., None], muon: Any, matrix: Any, x: Tensor) -> None:
        entry, mesh = muon.model.entries[matrix.name], muon.mesh
        places = {axis: (mesh[axis].index, mesh[axis].size) for axis in entry["shards"]}
        if (stacked := _place_in_stack(entry, places, matrix.place)) is not None:
            shape, offsets = (1,) * len(stacked) + x.shape, (*stacked, 0, 0)
            for what, values in zip(SEEN, (x, _unit_step(x, muon.options)), strict=True):
                kept = values.to("cpu", torch.float32, copy=True).view(shape)
                self._seen[what, matrix.name][matrix.place] = Piece(offsets, kept)
        orthogonalise(muon, matrix, x)

    def take(self, what: str, name: str) -> list[Piece]:
        return list(self._seen.pop((what, name), {}).values())


def _unit_step(direction: Tensor, options: Mapping[str, Any]) -> Tensor:
    """How torch moves a matrix along this direction, at a rate of 1."""
    moved = torch.zeros_like(direction, dtype=torch.float32)
    moved.grad = direction.float()
    shaping = {key: options[key] for key in ("ns_coefficients", "ns_steps", "adjust_lr_fn")}
    torch.optim.Muon([moved], lr=1, weight_decay=0, momentum=0, **shaping).step()
    return moved


def _place_in_stack(
    entry: Mapping[str, Any], places: Mapping[str, tuple[int, int]], place: int
) -> tuple[int, ...] | None:
    """In the whole parameter. None for a matrix that only pads a rank's stack."""
    stack = entry["shape"][:-2]
    shards = {axis: each for axis, each in entry["shards"].items() if each["dim"] < len(stack)}
    boxes = find_boxes({"shape": stack, "shards": shards}, places, range(place, place + 1))
    return boxes[0].offsets if boxes else None


class PlainMuon:
    """Beside the plain model: one parameter's momentum, and then its step."""

    def __init__(self, parameter: Tensor, options: Mapping[str, Any], decay: float) -> None:
        self.weights, self._options, self._decay = parameter.detach(), options, decay
        self._momentum, self._rate = torch.zeros_like(self.weights), 0.0
        self.direction = torch.zeros(())

    def advance(self, gradient: Tensor, rate: float) -> None:
        momentum, self._rate = self._options["momentum"], rate
        self._momentum.lerp_(gradient, 1 - momentum)
        ahead = momentum if self._options["nesterov"] else 1.0
        self.direction = gradient.lerp(self._momentum, ahead)

    def step(self, unit_step: Tensor) -> None:
        self.weights.mul_(1 - self._rate * self._decay).add_(unit_step, alpha=self._rate)
