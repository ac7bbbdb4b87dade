"""`backend.compile`: each function of blocks.py as one graph for torch.compile.

A function is traced once, on tensors without values. All that differs between its calls is either
an input of the graph or stays behind `outside`, so layers and steps share one compilation.
"""

import importlib.util
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..errors import UsageError
from .graphs import trace
from .outside import Form, running

_HELD = frozenset({"dw", "seeds", "watch", "check"})
"""The arguments that have a state. A graph uses them through `outside` alone."""


def require_toolchain(device: torch.device) -> None:
    """Inductor would fail in the first step, under a long traceback."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        lack, remedy = "Triton, which is not installed", "install the `triton` package"
    elif device.type == "cpu" and not shutil.which(compiler):
        lack, remedy = f"a C++ compiler, and `{compiler}` was not found", "install one or set CXX"
    else:
        return
    raise UsageError(
        f"torch.compile needs {lack}",
        at="backend.compile=true",
        help=f"{remedy}, or compile again with backend.compile=false",
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)
    graphs: dict[Hashable, tuple[Callable[..., Any], Any, Any]] = {}

    @wraps(function)
    def call(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        inputs = {n: _as_input(n, value) for n, value in arguments.items() if n not in _HELD}
        leaves, structure = pytree.tree_flatten(inputs)
        leaves = list(map(_as_leaf, leaves))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors):  # a dry run
            return function(*values)
        key = tuple(Form.of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in graphs:
            graph, sites, pack = trace(function, leaves, structure, _HELD.intersection(names))
            # Inductor would otherwise choose among a GPU's reductions by timing them.
            options: Any = {"deterministic": True}
            optimized = torch.compile(graph, fullgraph=True, dynamic=False, options=options)
            graphs[key] = optimized, sites, pack
        optimized, sites, pack = graphs[key]
        with running(sites, arguments):
            return pack(optimized(*tensors))

    return call


def _as_input(name: str, value: Any) -> Any:
    """An argument, in a form that is the same for each layer and micro-batch."""
    if name == "batch":
        return value.fields
    if name in ("w", "scalars", "constants"):
        return dict(sorted(value.items()))
    if isinstance(value, Tensor):  # Its strides are those of whichever block or link made it.
        return value.contiguous().view(-1).view(value.shape)
    return value


def _as_leaf(value: Any) -> Any:
    """A graph would be specialised on a number's value, and on a tensor that comes twice."""
    if isinstance(value, float):
        return torch.tensor(value)
    return value.detach() if isinstance(value, Tensor) else value
