"""Gradients from PyTorch's own formulas, by recording autograd on one operator."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright.ir import aten, operators
from shardwright.ir.builder import Builder, prune, rewrite, substitute
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.torch_internals import TorchDispatchMode
from shardwright.ir.types import TensorType
from shardwright.passes.canonicalize.spellings import simplify
from shardwright.passes.errors import source_of


def derive(
    b: Builder, op: Op, incoming: Sequence[Value | None], wanted: Sequence[bool]
) -> list[Value | None]:
    """The gradient of each wanted operand, given those of the results."""
    try:
        region, found = _record(op, [gradient is not None for gradient in incoming], wanted)
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"the gradient of `{op.kind}` cannot be compiled",
            at=source_of(op),
            note=str(error).partition("\n")[0],
            help="write it with other operators, or as a torch.autograd.Function",
        ) from error
    gradients = iter(b.inline(region, [*op.operands, *op.results, *filter(None, incoming)]))
    return [next(gradients) if has_gradient else None for has_gradient in found]


@torch.enable_grad()
def _record(op: Op, reached: list[bool], wanted: Sequence[bool]) -> tuple[Region, list[bool]]:
    """A region from (operands, results, their gradients) to the gradients that autograd finds."""
    recorder = _Recorder()
    operands = [recorder.input(v, grad) for v, grad in zip(op.operands, wanted, strict=True)]
    call = op.on(operands)
    with recorder:
        returned = aten.execute(op.kind, call.args, call.kwargs, device="meta")
    results = [
        r for r in (returned if isinstance(returned, list | tuple) else [returned]) if r is not None
    ]

    # The forward's results exist already; only its intermediates are computed again.
    existing = {recorder.value(result): Value(aten.type_of(result)) for result in results}
    recorder.inputs += existing.values()
    pairs = [
        (r, recorder.input(v))
        for r, v, has in zip(results, op.results, reached, strict=True)
        if has
    ]
    pairs = [(result, seed) for result, seed in pairs if result.requires_grad]
    leaves = [tensor for tensor in operands if tensor.requires_grad]
    found: Sequence[torch.Tensor | None] = [None] * len(leaves)
    if pairs:
        outputs, seeds = zip(*pairs, strict=True)
        with recorder:
            found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    ops = tuple(substitute(recorded, existing) for recorded in recorder.b.ops)
    gradients = tuple(recorder.value(gradient) for gradient in found if gradient is not None)
    region = prune(rewrite(prune(Region(tuple(recorder.inputs), ops, gradients)), simplify))
    for kept in region.ops:
        if operators.is_random(kept) or kept.kind == "as_strided":
            raise NotImplementedError(f"PyTorch's formula for it needs `{kept.kind}`")
    remaining = iter(found)
    return region, [grad and next(remaining) is not None for grad in wanted]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.b = Builder()
        self.inputs: list[Value] = []
        # Holding the tensor keeps its id from being used again.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._aliased: set[Value] = set()

    def input(self, like: Value, requires_grad: bool = False) -> torch.Tensor:
        tensor = aten.meta_tensor(like).requires_grad_(requires_grad)
        self.inputs.append(Value(TensorType(like.shape, like.dtype)))
        self._values[id(tensor)] = tensor, self.inputs[-1]
        return tensor

    def value(self, arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(self.value, arg))
        if not isinstance(arg, torch.Tensor):
            return arg
        if id(arg) in self._values:
            return self._values[id(arg)][1]
        if arg.ndim == 0 and not arg.is_meta:  # a Python number that autograd saved
            return arg.item()
        raise NotImplementedError("PyTorch's formula for it keeps a tensor of its own")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        args, kwargs = aten.normalize(func, args, kwargs or {})
        args, kwargs = self.value(args), {name: self.value(arg) for name, arg in kwargs.items()}
        kind = aten.kind_of(func)
        if func._schema.is_mutable:
            if args[0] in self._aliased:
                raise NotImplementedError("PyTorch's formula for it writes to a view")
            kind = kind.removesuffix("_")
        results = [args[0]] if kind == "detach" else self.b.emit(kind, *args, **kwargs)
        if kind != "detach" and aten.may_alias(kind):
            self._aliased.update((args[0], *results))
        tensors = returned if isinstance(returned, list | tuple) else [returned]
        for tensor, value in zip((t for t in tensors if t is not None), results, strict=True):
            self._values[id(tensor)] = tensor, value
        return returned
