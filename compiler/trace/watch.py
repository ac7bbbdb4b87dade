"""Marking the outputs of modules while the model is traced."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from shardwright.compiler.trace.builder import INPUTS
from shardwright.compiler.trace.tensor import Traced


def watch(output: Tensor) -> Tensor:
    """The target of a node that marks a module's output."""
    return output


@contextmanager
def marking_outputs(root: nn.Module, paths: Collection[str]) -> Iterator[None]:
    """An output that ignores the tokens gets no mark: its norm would count the micro-batches."""

    def mark(module: nn.Module, args: Any, output: Any) -> None:
        tensor = next(_activations(output), None)
        if tensor is None or tensor.builder.in_region:
            return
        builder, node = tensor.builder, tensor.node
        builder.locate()
        if builder.origin.module in paths and node.meta["varies"] in INPUTS:
            tensor.slot.node = builder.add(watch, (node,), {}, node.meta["type"])

    with ExitStack() as hooks:
        for module in dict.fromkeys(map(root.get_submodule, paths)):
            hooks.enter_context(module.register_forward_hook(mark))
        yield


def _activations(output: Any) -> Iterator[Traced]:
    if isinstance(output, Traced) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _activations(item)
