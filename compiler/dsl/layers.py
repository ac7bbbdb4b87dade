"""The layers that a model is made of. A new layer is a row of `LAYERS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.compiler.dsl.experts import Experts, Networks
from shardwright.compiler.dsl.values import Flag, OptionalNumber, Positive, Probability, Size
from shardwright.ir.diagnostics import UserError

INITIAL_STD = 0.02
"""GPT-2's choice. With torch's default of 1 for embeddings, a tied head starts far from uniform."""


class DefinedModule(nn.Module):
    """The base of the class that each `module` or `model` becomes."""

    _inputs: Sequence[str] = ()
    _results: int | None = None
    _forward: Any = None

    def forward(self, *inputs: Tensor) -> Any:
        return self._forward(self, *inputs)


class Stack(nn.ModuleList):
    """Layers called in turn. Every one of them gets the arguments after the first."""

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for layer in self:
            x = call_layer(layer, x, *others)
        return x


@dataclass(frozen=True)
class Layer:
    build: Callable[..., nn.Module | nn.Parameter]
    check_input: Callable[[Any, Tensor], None] | None = None


def call_layer(layer: nn.Module, *inputs: Tensor) -> Any:
    name = type(layer).__name__
    is_built_in = name in LAYERS and not isinstance(layer, DefinedModule)
    if is_built_in and (check_input := LAYERS[name].check_input):
        check_input(layer, *inputs)
    return layer(*inputs)


def look_up_positions(table: nn.Embedding, positions: Tensor) -> Tensor:
    """Calls an embedding on `positions(...)`, whose largest value is known from its shape."""
    length, rows = positions.shape[-1], table.num_embeddings
    if length > rows:
        raise UserError(
            f"a sequence of {length} tokens is longer than this table of {rows} positions",
            key="train.seq_len",
            help=f"set train.seq_len={rows} or less, or give the table {length} rows",
        )
    return table(positions)


def _linear(
    inputs: Size, outputs: Size, bias: Flag = True, std: Positive = INITIAL_STD
) -> nn.Module:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _embedding(rows: Size, features: Size, std: Positive = INITIAL_STD) -> nn.Module:
    layer = nn.Embedding(rows, features)
    nn.init.normal_(layer.weight, std=std)
    return layer


def _layer_norm(features: Size, eps: Positive = 1e-5, bias: Flag = True) -> nn.Module:
    return nn.LayerNorm(features, eps=eps, bias=bias)


def _rms_norm(features: Size, eps: Positive = 1e-5) -> nn.Module:
    return nn.RMSNorm(features, eps=eps)


def _experts(
    features: Size,
    width: Size,
    experts: Size,
    top_k: Size = 2,
    normalize: Flag = True,
    std: Positive = INITIAL_STD,
) -> nn.Module:
    if top_k > experts:
        raise ValueError(f"a token cannot choose top_k={top_k} of {experts} experts")
    gate = _linear(features, experts, bias=False, std=std)
    return Experts(gate, Networks(features, width, experts, std), top_k, normalize)


def _dropout(p: Probability) -> nn.Module:
    return nn.Dropout(float(p))


def _parameter(
    *shape: Size, std: Positive = INITIAL_STD, fill: OptionalNumber = None
) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape))
    if fill is None:
        nn.init.normal_(parameter, std=std)
    else:
        nn.init.constant_(parameter, fill)
    return parameter


def _check_features(layer: Any, x: Tensor) -> None:
    first: Any = layer.gate if isinstance(layer, Experts) else layer
    name, features = type(layer).__name__, first.weight.shape[-1]
    if not x.is_floating_point():
        raise UserError(
            f"this {name} takes features, but gets token ids or positions",
            help="pass them through an Embedding first",
        )
    if x.shape[-1] != features:
        raise UserError(
            f"this {name} takes {features} features, but gets {x.shape[-1]}",
            note=f"its input has shape {list(x.shape)}",
        )


def _check_ids(layer: nn.Embedding, x: Tensor) -> None:
    if x.is_floating_point():
        raise UserError(
            "an Embedding takes token ids or positions, but gets features",
            note=f"its input has shape {list(x.shape)}",
        )


LAYERS = {
    "Linear": Layer(_linear, _check_features),
    "Embedding": Layer(_embedding, _check_ids),
    "LayerNorm": Layer(_layer_norm, _check_features),
    "RMSNorm": Layer(_rms_norm, _check_features),
    "Experts": Layer(_experts, _check_features),
    "Dropout": Layer(_dropout),
    "Parameter": Layer(_parameter),
}
SHADOWED = frozenset({"Experts"})
"""A file's own module may have one of these names, and then hides the layer."""
