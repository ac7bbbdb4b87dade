"""Traces a module that follows transformers' experts interface as one node.

Its own forward loops over the tokens of each expert, whose number no trace can know.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from shardwright.compiler.trace.builder import TOKEN_IDS, Builder
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.types import TensorType

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "down_proj")
_OTHER_WAY = "apply it to the module's result, or use a model without it"


def experts(*operands: Any, **options: Any) -> Tensor:
    """The target of such a node. Its meta holds the graph of the `activation`."""
    raise NotImplementedError("an `experts` node only stands for the module that it came from")


def expert_modules(root: nn.Module) -> list[Any]:
    return [each for each in root.modules() if all(hasattr(each, name) for name in _INTERFACE)]


def stack_names(module: Any) -> list[str]:
    """The first matrices and the second, and then the biases of each if there are any."""
    matrices = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*matrices, *(f"{name}_bias" for name in matrices if module.has_bias)]


def stacked_biases(root: nn.Module) -> set[str]:
    """The parameters that have a matrix's shape, but hold a vector for each expert."""
    biases = {getattr(m, name) for m in expert_modules(root) for name in stack_names(m)[2:]}
    return {name for name, parameter in root.named_parameters() if parameter in biases}


def activation_of(module: Any) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def routed_arguments(module: nn.Module, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    """The tokens, the experts that each chose, and their weights, however they were passed."""
    return inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]


@contextmanager
def standing_in_for_experts(recorder: Recorder, root: nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for module in expert_modules(root):
            patches.enter_context(
                patch.object(module, "forward", partial(_record, recorder, module))
            )
        yield


def _record(recorder: Recorder, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    builder = recorder.builder
    x, chosen, weights = routed_arguments(module, args, kwargs)
    if getattr(module, "has_post_expert_norm", False):
        builder.refuse("each expert's result passes through a norm", help=_OTHER_WAY)
    up, down, *biases = (getattr(module, name) for name in stack_names(module))
    up_bias, down_bias = biases or (None, None)
    width = up.shape[2 if module.is_transposed else 1]
    activation = _record_activation(
        builder, activation_of(module), TensorType((1, width), up.dtype)
    )

    operands = x.to(up.dtype), chosen.long(), weights, up, down, up_bias
    nodes = [None if operand is None else recorder.adopt(operand).node for operand in operands]
    builder.locate()
    options = {"transposed": True} if module.is_transposed else {}
    shape = len(x), down.shape[2 if module.is_transposed else 1]
    node = builder.add(experts, nodes, options, TensorType(shape, up.dtype))
    node.meta.update(activation=activation, name="mixed")
    result: Tensor = Traced.of(builder, node if torch.is_grad_enabled() else builder.detach(node))
    if down_bias is not None:
        result = result + _mixed_biases(down_bias, chosen, weights)
    return result.to(x.dtype)


def _mixed_biases(biases: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Kept out of the operator, so that they are not added once for each rank that splits it."""
    zeros = torch.zeros_like(weights[:, :1]).expand(-1, len(biases))
    return zeros.scatter_add(1, chosen, weights).to(biases.dtype) @ biases


def _record_activation(
    builder: Builder, activate: Callable[[Tensor], Tensor], wide: TensorType
) -> fx.Graph:
    with builder.region() as graph:
        given = builder.source("placeholder", "wide", wide, varies=TOKEN_IDS)
        result = activate(Traced.of(builder, given)).to(wide.dtype)
        assert isinstance(result, Traced)
        graph.output(result.node)
    if any(source.graph is not graph for node in graph.nodes for source in node.all_input_nodes):
        builder.refuse(
            "the experts' activation has parameters or buffers of its own",
            help="use an activation without them, such as silu",
        )
    return graph
