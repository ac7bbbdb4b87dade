"""Tasks in which the model returns logits, and the loss is their cross-entropy with `targets`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.backends.runtime.data.batch import ROWS, Staged
from shardwright.compiler.models import Model
from shardwright.compiler.task.base import Fields, Objective, Task
from shardwright.compiler.trace.capture import check_logits
from shardwright.ir.builder import Builder
from shardwright.ir.graph import Block, Graph
from shardwright.ir.operators import IGNORED_TARGET
from shardwright.ir.types import TensorType


@dataclass(frozen=True)
class TokenTask(Task):
    inputs: tuple[str, ...]
    """The fields that `Model.forward` takes, in its order."""

    def run(self, model: Model, batch: Fields) -> tuple[Tensor, ...]:
        logits = model.forward(*(batch[name] for name in self.inputs))
        return (check_logits(logits, batch["targets"].shape),)

    def objective(self, traced: Graph, model: Model) -> Objective:
        return Objective(with_loss(traced), vocabulary(traced))

    def weight(self, batch: Fields) -> float:
        return int((batch["targets"] != IGNORED_TARGET).sum())

    def plain_loss(self, outputs: tuple[Tensor, ...], batch: Fields) -> Tensor:
        (logits,) = outputs
        return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")


@dataclass(frozen=True)
class CausalTask(TokenTask):
    has_documents: bool

    def blank(self, micro_batches: int, samples: int) -> Staged:
        """In one tensor, as the programs of all releases take it."""
        (length,) = self.fields["ids"].shape
        if self.has_documents:
            return torch.zeros(len(ROWS), micro_batches, samples, length, dtype=torch.int64)
        return torch.zeros(micro_batches, samples, length + 1, dtype=torch.int64)


def causal_lm(settings: Mapping[str, Any]) -> TokenTask:
    row = TensorType((settings["train"]["seq_len"],), torch.int64)
    has_documents = settings.get("data", {}).get("mask_documents", False)
    return CausalTask({"ids": row, "targets": row}, ("ids",), has_documents)


def with_loss(graph: Graph) -> Graph:
    """From a graph that returns logits to one that returns the sum of its tokens' cross-entropy."""
    (block,) = graph.blocks.values()
    (logits,) = block.forward.outputs
    b = Builder()
    for op in block.forward.ops:
        b.append(op)
    logits.name = logits.name or "logits"
    targets = b.declare("batch", "targets", type=TensorType(logits.shape[:2], torch.int64))
    loss = b("cross_entropy", logits, targets)
    loss.name = "loss"
    return replace(graph, blocks={block.name: Block(block.name, {"forward": b.region((), [loss])})})


def vocabulary(graph: Graph) -> int:
    """The number of tokens that the model can both read, in fields named `*ids`, and predict."""
    (block,) = graph.blocks.values()
    body = block.forward
    ids = {op.result for op in body.ops if op.kind == "batch" and op.args[0].endswith("ids")}
    sizes = [body.outputs[0].shape[-1]]
    for op in body.ops:
        if op.kind == "embedding" and op.args[1] in ids:
            sizes.append(op.args[0].shape[0])
        elif op.kind in ("view", "reshape", "to", "transpose", "t") and op.args[0] in ids:
            ids.add(op.result)
    return min(sizes)
