"""Records each operator that the model calls."""

from typing import Any

import torch
from torch import fx

from shardwright.compiler.trace import constants
from shardwright.compiler.trace.builder import Builder, aten
from shardwright.compiler.trace.memory import Slot, View
from shardwright.compiler.trace.private import Overload
from shardwright.compiler.trace.shapes import Result, map_tensors, tensors_in
from shardwright.compiler.trace.tensor import Traced
from shardwright.ir.aten import kind_of

_CASTS = {"to", "_to_copy", "type_as"}
_DATA_DEPENDENT_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_DATA_DEPENDENT_COMPOSITES = {"where", "nonzero_numpy", "repeat_interleave", "tensor_split"}


class Recorder:
    def __init__(self, builder: Builder, dtype: torch.dtype) -> None:
        self.builder = builder
        self.dtype = dtype
        """That of the parameters."""
        self.autocast_off = False
        """Whether the model is inside `torch.autocast(enabled=False)`."""
        self.stand_ins: dict[int, Traced] = {}
        """For each of the module's own tensors, by its id."""
        self.buffers: set[Slot] = set()

    def adopt(self, tensor: torch.Tensor) -> Traced:
        """The traced form of any tensor that the model's code uses."""
        if isinstance(tensor, Traced) and tensor.builder is self.builder:
            tensor.take_name()
            return tensor
        if id(tensor) in self.stand_ins:
            return self.stand_ins[id(tensor)]
        if isinstance(tensor, Traced) or tensor.is_meta or tensor.requires_grad:
            self.builder.refuse(
                f"a tensor of shape {list(tensor.shape)} is neither a parameter nor a buffer",
                help="keep it in an `nn.Parameter` or `register_buffer`; keep lists of modules "
                "in an `nn.ModuleList`",
            )
        literal = Traced.of(self.builder, self.builder.literal(tensor))
        literal.slot.owner = "a tensor that was made outside it"
        return literal

    def call(self, overload: Overload, *args: Any, **kwargs: Any) -> Any:
        """Record an operator that changes none of its operands, and return its traced results."""
        try:
            results = self.builder.shapes.infer(overload, args, kwargs)
        except RuntimeError as error:
            if not _needs_data(overload, args, error):
                raise
            return self._precompute(overload, args, kwargs)
        operands = tensors_in((args, kwargs))
        if isinstance(results, Result):
            return self._single(overload, args, kwargs, results, operands)
        if isinstance(results, list | tuple) and any(isinstance(r, Result) for r in results):
            return self._several(overload, args, kwargs, results, operands)
        return results

    def _single(
        self, overload: Overload, args: Any, kwargs: Any, result: Result, operands: list[Traced]
    ) -> Traced:
        if result.base is not None and result.is_base:
            return operands[result.base]
        if kind_of(overload) in _CASTS:
            node = self.builder.cast(args[0].node, result.type.dtype)
        else:
            node = self.builder.operator(overload, *_nodes(args, kwargs), result.type)
            constants.settle_comparison(node)
        return self._wrap(node, None, result, operands)

    def _several(
        self, overload: Overload, args: Any, kwargs: Any, results: Any, operands: list[Traced]
    ) -> Any:
        if not all(result is None or isinstance(result, Result) for result in results):
            self.builder.refuse(
                f"`{kind_of(overload)}` returns something other than tensors",
                help="use an operator that returns a tensor or a flat list of them",
            )
        types = tuple(result and result.type for result in results)
        node = self.builder.operator(overload, *_nodes(args, kwargs), types)
        return type(results)(
            result and self._wrap(node, index, result, operands)
            for index, result in enumerate(results)
        )

    def _wrap(
        self, call: fx.Node, index: int | None, result: Result, operands: list[Traced]
    ) -> Traced:
        node = call if index is None else self.builder.item(call, index)
        detached = not torch.is_grad_enabled()
        view = None
        if result.base is not None:
            base = operands[result.base]
            view = View(base.slot, base.node, call, index, detached)
        node = self.builder.detach(node) if detached else node
        return Traced.of(self.builder, node, result.strides, view)

    def _precompute(self, overload: Overload, args: Any, kwargs: Any) -> Any:
        """An operator whose shape depends on its data can stay only as its result."""
        for operand in tensors_in((args, kwargs)):
            require_known_shape(self.builder, f"`{kind_of(overload)}`", operand)
        args, kwargs = map_tensors((args, kwargs), Traced.value)
        results = overload(*args, **kwargs)
        return map_tensors(results, lambda x: Traced.of(self.builder, self.builder.literal(x)))


def require_known_shape(builder: Builder, what: str, operand: Traced) -> None:
    if reason := operand.node.meta["varies"]:
        builder.refuse(
            f"the shape of {what} depends on {reason}",
            note="every shape must be known when compiling",
            help="keep the full shape and mask it, with `torch.where` or `masked_fill`\n"
            "for a loop over experts, give its module the whole interface of docs/experts.md",
        )


def _needs_data(overload: Overload, args: Any, error: RuntimeError) -> bool:
    """Whether a run on meta tensors failed for want of their elements."""
    if overload is aten.index.Tensor:  # It has the tag, but only for masks, which are gone by now.
        return False
    if not _DATA_DEPENDENT_TAGS.isdisjoint(overload.tags):
        return True
    return kind_of(overload) in _DATA_DEPENDENT_COMPOSITES and "meta" in str(error).lower()


def _nodes(args: Any, kwargs: Any) -> tuple[Any, Any]:
    return map_tensors((args, kwargs), lambda tensor: tensor.node)
