"""The loss that a traced model is trained on."""

from dataclasses import replace

import torch

from shardwright.ir import operators
from shardwright.ir.builder import Builder
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Block, Graph, Op
from shardwright.ir.types import TensorType
from shardwright.passes.errors import source_of


def with_loss(graph: Graph) -> Graph:
    """From a graph that returns logits to one that returns the sum of its tokens' cross-entropy."""
    (block,) = graph.blocks.values()
    (logits,) = block.forward.outputs
    b = Builder()
    for op in block.forward.ops:
        _check_standalone(op)
        b.append(op)
    logits.name = logits.name or "logits"
    targets = b.declare("batch", "targets", type=TensorType(logits.shape[:2], torch.int64))
    loss = b("cross_entropy", logits, targets)
    loss.name = "loss"
    return replace(graph, blocks={block.name: Block(block.name, {"forward": b.region((), [loss])})})


def _check_standalone(op: Op) -> None:
    if operators.is_aten(op.kind) and "." in op.kind:
        raise UserError(
            f"the operator `{op.kind}` is not part of PyTorch, so the program could not call it",
            at=source_of(op),
            help="write it with PyTorch's own operators, or as a torch.autograd.Function",
        )
    for inner in (inner for region in op.regions for inner in region.ops):
        _check_standalone(inner)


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
