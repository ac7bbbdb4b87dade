"""Low-rank adapters beside a model's linear layers: `y = layer(x) + alpha / rank * B(A(x))`.

The layer keeps its class and its parameters' names. `A` and `B` become its children.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright.backends.runtime.adapters import DOWN, UP
from shardwright.compiler.config.schema.model import LoraConfig
from shardwright.compiler.models import Model
from shardwright.compiler.models.recipes import Step
from shardwright.compiler.models.tensors import list_tensors
from shardwright.ir import paths
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph

TARGETS = "model.lora.targets"
_LEAVE_OUT = f"name the other layers in `{TARGETS}`"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer whose weight is [in, out]."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def adapter_names(path: str) -> Iterator[str]:
    return (f"{path}.{child}.weight" for child in (DOWN, UP))


def add_adapters(model: Model, targets: Sequence[str], lora: LoraConfig) -> Model:
    """`A` starts as peft's does, and `B` at zero, so the first step is the base model's."""
    module, scale = model.module, lora.alpha / lora.rank
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    starts: dict[int, tuple[Step, dict[str, Any]]] = {}
    for layer, path in {module.get_submodule(path): path for path in targets}.items():
        weight, is_transposed = _weight_of(layer, path), _is_transposed(layer)
        outputs, inputs = weight.T.shape if is_transposed else weight.shape
        bound = 1 / math.sqrt(inputs)
        adapts = {"weight": first_names[id(weight)], "scale": scale, "transposed": is_transposed}
        for child, sizes, step in (
            (DOWN, (inputs, lora.rank), Step("uniform", (-bound, bound))),
            (UP, (lora.rank, outputs), Step("constant", (0.0,))),
        ):
            linear = nn.Linear(*sizes, bias=False, device="meta")
            layer.add_module(child, linear)
            starts[id(linear.weight)] = step, adapts
        hook = partial(_adapt, scale=scale, dropout=lora.dropout)
        layer.register_forward_hook(hook, prepend=True, with_kwargs=True)

    entries = dict(model.entries)
    for named in (each for each in list_tensors(module) if id(each.tensor) in starts):
        step, adapts = starts[id(named.tensor)]
        init = {"steps": [step.to_json(f"{named.name}:0")]}
        entries[named.name] = {"aliases": named.aliases, "persistent": True}
        entries[named.name] |= {"init": init, "adapts": adapts}
    return replace(model, entries=entries)


def _adapt(
    layer: nn.Module, args: Any, kwargs: Any, y: Tensor, *, scale: float, dropout: float
) -> Tensor:
    x = args[0] if args else next(iter(kwargs.values()))
    low = layer.get_submodule(DOWN)(F.dropout(x, dropout, layer.training) if dropout else x)
    return y + layer.get_submodule(UP)(low if scale == 1 else low * scale)  # where it is narrow


def _weight_of(layer: nn.Module, path: str) -> Tensor:
    """Refuses a layer into whose weight an adapter could not be merged."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if hasattr(layer, DOWN):
        reason = "it has an adapter already"
    elif weight is None:
        reason = "its weight is computed from other parameters"
    elif not (_is_transposed(layer) or _is_plain_product(layer)):
        reason = f"`{type(layer).__name__}` computes something else than `x @ weight.T + bias`"
    else:
        return weight
    raise UserError(f"`{path}` cannot have an adapter", key=TARGETS, note=reason, help=_LEAVE_OUT)


def _is_plain_product(layer: nn.Module) -> bool:
    """A subclass with a forward of its own is tried on a few numbers."""
    if type(layer).forward is nn.Linear.forward:
        return True
    x, weight, bias = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    given = {"weight": weight} | ({} if layer.bias is None else {"bias": bias[0]})
    try:
        found = torch.func.functional_call(layer, given, x[None])[0]
        return torch.allclose(found, F.linear(x, weight, given.get("bias")), atol=1e-5)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False


def check_adapters(traced: Graph, model: Model) -> None:
    """Refuse an adapted weight that the model applies without calling its layer."""
    entries = model.entries
    adapted = {e["adapts"]["weight"]: name for name, e in entries.items() if "adapts" in e}
    if not adapted:
        return
    body = traced.block_of(traced.calls[0]).forward
    users = body.users()
    readers = {op.args[0]: users[op.result] for op in body.ops if op.kind == "weight"}
    for weight, adapter in adapted.items():
        owners = [name.rpartition(".")[0] for name in (weight, *entries[weight]["aliases"])]
        for origin in (op.origin for op in readers.get(weight, ())):
            is_inside = any(paths.is_within(origin.module, owner) for owner in owners)
            if not (is_inside and readers.get(adapter)):
                raise UserError(
                    f"the model uses `{weight}` without calling its layer",
                    key=TARGETS,
                    note=f"an adapter would be left out at {origin.file}:{origin.line}",
                    help=_LEAVE_OUT,
                )
