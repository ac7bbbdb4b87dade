"""From an nn.Module on the meta device to the IR."""

from collections.abc import Mapping

import torch
from torch import nn

from shardwright.compiler.trace.capture import Forward, trace_fx
from shardwright.compiler.trace.lower import lower
from shardwright.ir.graph import Graph

__all__ = ["trace", "trace_fx"]


def trace(
    forward: Forward,
    module: nn.Module,
    shape: tuple[int, int],
    buffer_values: Mapping[str, torch.Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Graph:
    """The graph of `forward`, which takes token ids of this shape to logits by running `module`.

    `buffer_values` holds the real contents of buffers, which the model's code may branch on.
    The model sees its fp32 parameters in `dtype`, and its buffers as it declared them.
    """
    return lower(trace_fx(forward, module, shape, buffer_values, dtype), module)
