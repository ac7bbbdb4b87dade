"""The loss that a traced model is trained on."""

from dataclasses import replace

import torch

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Block, Graph
from shardwright.ir.types import TensorType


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
    """The number of tokens that the model can both read and predict."""
    (block,) = graph.blocks.values()
    body = block.forward
    ids = {op.result for op in body.ops if op.kind == "batch"}
    sizes = [body.outputs[0].shape[-1]]
    for op in body.ops:
        if op.kind == "embedding" and op.args[1] in ids:
            sizes.append(op.args[0].shape[0])
        elif op.kind in ("view", "reshape", "to", "transpose", "t") and op.args[0] in ids:
            ids.add(op.result)
    return min(sizes)
