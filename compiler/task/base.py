"""What the compiler and `check` need to know of any task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from shardwright.backends.runtime.data.batch import Staged
from shardwright.compiler.models import Model
from shardwright.ir.graph import Graph, Region
from shardwright.ir.types import TensorType

Fields = Mapping[str, Tensor]
"""A micro-batch, by the names that `batch` operators read. Its samples lie along dimension 0."""


@dataclass(frozen=True)
class Objective:
    graph: Graph
    """Returns a micro-batch's summed loss. A step's loss is their sum over that of the weights."""
    vocab: int
    """The number of tokens that the model can both read and predict; 0 if it has none."""
    weight: Region | None = None
    """Computes a micro-batch's weight on the host. None counts its targets."""
    prepared: Mapping[str, Any] = field(default_factory=dict)
    """What the program's data must know, for `data.prepared` in its settings."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Task(ABC):
    fields: Mapping[str, TensorType]
    """The tensors of one sample."""

    def batch_types(self, samples: int) -> dict[str, TensorType]:
        return {name: replace(t, shape=(samples, *t.shape)) for name, t in self.fields.items()}

    def blank(self, micro_batches: int, samples: int) -> Staged:
        """A rank's part of a step, all zeros."""
        return {
            name: torch.zeros((), dtype=type.dtype).expand(micro_batches, *type.shape)
            for name, type in self.batch_types(samples).items()
        }

    @abstractmethod
    def run(self, model: Model, batch: Fields) -> tuple[Tensor, ...]:
        """Call the model, on real or traced tensors, and return what the loss is made from."""

    @abstractmethod
    def objective(self, traced: Graph, model: Model) -> Objective:
        """`traced` is the graph of `run`."""

    @abstractmethod
    def weight(self, batch: Fields) -> float:
        """What a micro-batch adds to the divisor of its step's loss."""

    @abstractmethod
    def plain_loss(self, outputs: tuple[Tensor, ...], batch: Fields) -> Tensor:
        """What the objective's graph returns, in plain PyTorch from the results of `run`."""
