"""Refuses a module with the experts interface whose forward is not what the interface describes.

The forward is not traced, so anything else that it did would be left out in silence.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.compiler.trace.experts import activation_of, expert_modules, stack_names
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Graph

Draw = Callable[[str, tuple[int, ...]], Tensor]
_TOKENS, _FEATURES = 4, 16
_MOST_DISTINCT = 2**20
_CANNOT_RUN = "it does not run on the CPU"


def check_experts(traced: Graph, root: nn.Module) -> None:
    body = traced.block_of(traced.calls[0]).forward
    top_ks = {op.origin.module: op.args[1].shape[1] for op in body.ops if op.kind == "experts"}
    modules, draw = expert_modules(root) if top_ks else [], cache(_draw)
    for path, module in (named for named in root.named_modules() if named[1] in modules):
        top_k = top_ks.get(path, min(top_ks.values()))
        if fault := _fault(module, top_k, draw):
            code = inspect.unwrap(type(module).forward).__code__
            raise UserError(
                f"`{path}` has the experts interface, but its forward does something else",
                at=Location(code.co_filename, code.co_firstlineno),
                note=f"{fault}\nthe program runs the interface's products and activation alone",
                help="move the rest into the module that calls it; see docs/experts.md",
            )


def _fault(module: Any, top_k: int, draw: Draw) -> str | None:
    shapes = {name: tuple(getattr(module, name).shape) for name in stack_names(module)}
    for name, _ in module.named_parameters():
        if name not in shapes:
            return f"it has the parameter `{name}`"
    # A forward may rely on its real sizes, which take long to try.
    for sizes in (_shrunk(shapes, module), shapes):
        stacks = {name: draw(name, shape) for name, shape in sizes.items()}
        if not (fault := _tried(module, stacks, top_k)):
            return None
    return None if fault is _CANNOT_RUN else fault


def _tried(module: Any, stacks: Mapping[str, Tensor], top_k: int) -> str | None:
    up = next(iter(stacks.values()))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_TOKENS, up.shape[1 if module.is_transposed else 2], generator=generator)
    weights, chosen = torch.rand(_TOKENS, len(up), generator=generator).topk(top_k)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = torch.get_rng_state()
        try:
            expected = _described(module, stacks, x, chosen, weights)
            found = torch.func.functional_call(module, dict(stacks), (x, chosen, weights))
            is_close = torch.allclose(found.float(), expected, rtol=1e-3, atol=1e-4)
        except Exception:  # noqa: BLE001 - a GPU kernel, say, or sizes of its own
            return _CANNOT_RUN
        if not torch.equal(before, torch.get_rng_state()):
            return "it draws random numbers"
    return None if is_close else "on a few random tokens, it gives another result"


def _described(
    module: Any, stacks: Mapping[str, Tensor], x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    def product(row: Tensor, name: str, expert: Tensor) -> Tensor:
        matrix = stacks[name][expert]
        row = row @ (matrix if module.is_transposed else matrix.T)
        return row + stacks[f"{name}_bias"][expert] if module.has_bias else row

    up, down, *_ = stacks
    activate = activation_of(module)
    rows = [
        torch.cat([product(activate(product(token[None], up, e)), down, e) for e in experts])
        for token, experts in zip(x, chosen, strict=True)
    ]
    return (torch.stack(rows) * weights[..., None]).sum(1)


def _shrunk(shapes: Mapping[str, tuple[int, ...]], module: Any) -> dict[str, tuple[int, ...]]:
    up, down, *_ = shapes
    count, wide = shapes[up][0], _FEATURES * (2 if module.has_gate else 1)
    small = {
        up: (count, _FEATURES, wide) if module.is_transposed else (count, wide, _FEATURES),
        down: (count, _FEATURES, _FEATURES),
        f"{up}_bias": (count, wide),
        f"{down}_bias": (count, _FEATURES),
    }
    return {name: small[name] for name in shapes}


def _draw(name: str, shape: tuple[int, ...]) -> Tensor:
    """The experts of a large stack share one matrix, so that it takes little memory."""
    generator = torch.Generator().manual_seed(len(name))
    distinct = shape if math.prod(shape) <= _MOST_DISTINCT else shape[1:]
    return (torch.randn(distinct, generator=generator) / shape[-1] ** 0.5).expand(shape)
