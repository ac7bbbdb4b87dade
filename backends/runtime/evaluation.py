"""The loss on held-out data, measured between steps."""

import math
from typing import Protocol

import torch
from torch import Tensor

from .data import Batch
from .mesh import Mesh
from .state import State


class ForwardStage(Protocol):
    def step(self, batch: Batch) -> Tensor | None: ...


class Evaluation:
    """A probe. It reads the weights, and changes nothing that training depends on."""

    def __init__(self, mesh: Mesh, state: State, stage: ForwardStage) -> None:
        self._mesh = mesh
        self._state = state
        self._stage = stage

    def __call__(self, step: int) -> dict[str, float]:
        settings = self._state.settings
        every = settings["eval"]["every"]
        is_due = step == settings["train"]["steps"] or (every and step % every == 0)
        return {"eval_loss": self.loss()} if is_due else {}

    def loss(self) -> float:
        """The mean over the counted targets of all held-out batches, however those are filled."""
        mesh, tokens = self._mesh, 0.0
        total = torch.zeros(1, dtype=torch.float64, device=mesh.device)
        for batch in self._state.loader.held_out():
            loss = self._stage.step(batch)
            if loss is not None and mesh["tp"].index == 0:
                total += loss
            tokens += batch.tokens
            del batch  # or two would be on the device while the next is read
        mesh.sum(total)
        return total.item() / tokens if tokens else math.nan
