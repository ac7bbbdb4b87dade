"""The tensors that the model's code sees during a trace."""

from typing import Any, NoReturn

import torch
from torch import fx

from shardwright.compiler.trace import constants, memory
from shardwright.compiler.trace.builder import Builder
from shardwright.compiler.trace.private import EmptyTensor, untraced
from shardwright.compiler.trace.source import Scope


class Traced(EmptyTensor):
    """Stands for a node of the graph.

    It claims to be on the CPU rather than on meta, so the model takes the branches of a real run
    and `torch.tensor(data, device=x.device)` keeps its data. The methods here are those that do
    not reach the dispatcher.
    """

    builder: Builder
    slot: memory.Slot
    scope: Scope
    """Where it was last assigned."""

    @staticmethod
    def of(
        builder: Builder,
        node: fx.Node,
        strides: tuple[int, ...] | None = None,
        view: memory.View | None = None,
    ) -> "Traced":
        type = node.meta["type"]
        tensor = Traced.create(type.shape, strides, type.dtype)
        tensor.builder, tensor.scope = builder, builder.scope
        tensor.slot = memory.Slot(node, builder.in_region, view, view.operand if view else None)
        return tensor

    @property
    def node(self) -> fx.Node:
        return memory.read(self.builder, self.slot)

    def assign(self, node: fx.Node) -> None:
        memory.write(self.builder, self.slot, node, tracked=torch.is_grad_enabled())
        self.scope = self.builder.scope

    def become(self, other: "Traced") -> None:
        self.take_shape_of(other)
        self.slot, self.scope = other.slot, other.scope

    def take_name(self) -> None:
        """Name the node after the variable that holds this tensor, unless it has a name."""
        meta = self.slot.node.meta
        if not meta.get("name"):
            meta["name"] = self.scope.variable_holding(self, self.builder.scope)

    def value(self) -> torch.Tensor:
        return constants.value_of(self.builder, self.node)

    def _read(self, method: str) -> Any:
        with untraced():
            return getattr(self.value().clone(), method)()

    def item(self) -> Any:
        return self._read("item")

    def tolist(self) -> Any:
        return self._read("tolist")

    def numpy(self, *, force: bool = False) -> Any:
        return self._read("numpy")

    def __bool__(self) -> bool:
        return self._read("__bool__")

    def __int__(self) -> int:
        return self._read("__int__")

    def __float__(self) -> float:
        return self._read("__float__")

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point():
            raise TypeError("only integer tensors of a single element can be used as an index")
        return self._read("__index__")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if self.slot.owner:
            memory.refuse_state(self.builder, self.slot.owner)
        self.builder.refuse(
            "an assignment to `.data` cannot be traced",
            help="for a straight-through gradient, use `x + (changed - x).detach()`",
        )

    @property
    def requires_grad(self) -> bool:
        return self.node.meta["gradient"]

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "Traced":
        # On an activation the flag changes no parameter's gradient.
        if self.slot.owner and requires_grad != self.requires_grad:
            memory.refuse_state(self.builder, f"`requires_grad` of {self.slot.owner}")
        return self

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.builder.refuse(
            "the model calls `backward` itself",
            note="the program computes gradients without autograd",
            help="write the plain forward; `memory.recompute` saves the memory of activations",
        )

    def register_hook(self, hook: Any) -> NoReturn:
        self.builder.refuse(
            "a hook on a tensor would never run",
            note="the program computes gradients without autograd",
            help="remove it, or change the gradient in a `torch.autograd.Function`",
        )

    register_post_accumulate_grad_hook = register_hook
