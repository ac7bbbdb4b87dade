"""Computes, when the model's code asks, the values that are known at compile time."""

from typing import Any

import torch
from torch import fx

from shardwright.compiler.trace.builder import Builder, aten, data_inputs
from shardwright.compiler.trace.private import untraced

_MAX_BYTES = 1 << 28


def is_known(node: fx.Node) -> bool:
    return not node.meta["varies"] and not any(map(_is_large, _missing(node)))


def value_of(builder: Builder, node: fx.Node) -> torch.Tensor:
    """The node's elements, on the CPU. Its operators stay in the graph."""
    if reason := node.meta["varies"]:
        builder.refuse(
            f"the model reads the value of a tensor that depends on {reason}",
            note="the program runs the same operators in every step, so Python code can only "
            "branch on values that are known when compiling",
            help="compute both cases and choose with `torch.where`, or remove the test",
        )
    missing = _missing(node)
    if any(map(_is_large, missing)):
        builder.refuse(
            "the model reads a value that is too large to compute while compiling",
            note=f"it comes from a tensor of more than {_MAX_BYTES >> 20} MiB",
            help="decide from shapes or settings instead",
        )
    with untraced():
        for step in missing:
            args, kwargs = fx.map_arg((step.args, step.kwargs), _operand)
            step.meta["value"] = step.target(*args, **kwargs)  # type: ignore[operator]
    node.meta["read"] = True
    return node.meta["value"]


def settle_comparison(node: fx.Node) -> None:
    """`rand() < 0`, which is LayerDrop turned off, has one answer whatever is drawn."""
    if node.target not in (aten.lt.Scalar, aten.ge.Scalar):
        return
    draw: Any = node.args[0]
    bound: Any = node.args[1]
    if draw.target is aten.rand.default and not 0 < bound < 1:
        answer = (bound >= 1) == (node.target is aten.lt.Scalar)
        value = torch.tensor(answer, device="cpu").expand(node.meta["type"].shape)
        node.meta.update(varies=None, value=value)


def _missing(node: fx.Node) -> list[fx.Node]:
    """The nodes to compute for `node`, each after its inputs."""
    ordered: dict[fx.Node, None] = {}
    pending = [node]
    while pending:
        step = pending.pop()
        if "value" in step.meta or step in ordered:
            continue
        inputs = [x for x in data_inputs(step) if "value" not in x.meta and x not in ordered]
        if inputs:
            pending += [step, *inputs]
        else:
            ordered[step] = None
    return list(ordered)


def _is_large(node: fx.Node) -> bool:
    type = node.meta["type"]
    return not isinstance(type, tuple) and type.nbytes > _MAX_BYTES


def _operand(node: fx.Node) -> Any:
    if "value" in node.meta:
        return node.meta["value"]
    type = node.meta["type"]  # Only its shape is read.
    return torch.empty((), dtype=type.dtype, device="cpu").expand(type.shape)
