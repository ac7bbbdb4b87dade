"""Appends nodes to an fx graph, and keeps the facts that tracing needs in their `meta`.

type      a `TensorType`; a tuple of them where `getitem` nodes take the results apart
origin    the module and source line
name      the user's variable, if there is one
gradient  whether a gradient flows from it to a trainable parameter
varies    why its value is unknown at compile time, or None
value     that value, once it has been computed
read      whether Python code has looked at that value
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import fx

from shardwright.compiler.trace.private import Overload
from shardwright.compiler.trace.shapes import Shapes, takes_device
from shardwright.compiler.trace.source import Scope, Stack
from shardwright.ir.aten import kind_of, type_of
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Origin
from shardwright.ir.types import TensorType

aten = torch.ops.aten

MAX_LITERAL = 65536
"""The most elements that a tensor written into the program's source may have."""

INPUTS = TOKEN_IDS, BATCH = "the token ids", "the batch"
"""Of all the reasons why a value varies, those that explain most."""

_CPU = torch.device("cpu")
_SHAPE_ONLY_OPERAND = {
    **dict.fromkeys(["expand_as", "view_as", "reshape_as"], 1),
    **dict.fromkeys(["new_empty", "new_zeros", "new_ones", "new_full"], 0),
    **dict.fromkeys(["empty_like", "zeros_like", "ones_like", "full_like"], 0),
    **dict.fromkeys(["rand_like", "randn_like", "randint_like"], 0),
}


def is_operator(node: fx.Node) -> bool:
    return hasattr(node.target, "overloadpacket")


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose elements a node reads, as opposed to their shape alone."""
    skipped = _SHAPE_ONLY_OPERAND.get(kind_of(node.target)) if is_operator(node) else None
    if skipped is None:
        return node.all_input_nodes
    return [arg for i, arg in enumerate(node.args) if i != skipped and isinstance(arg, fx.Node)]


class Builder:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.shapes = Shapes()
        self.main = self.graph = fx.Graph()
        self.scope = Scope()
        self.origin = Origin()
        self.refusal: UserError | None = None

    def locate(self) -> None:
        """Attribute the next nodes to the user's code that is running now."""
        self.scope = self.stack.scope()
        self.origin = self.scope.origin

    def refuse(self, message: str, *, note: str = "", help: str, key: str = "") -> NoReturn:
        """Raise an error at the user's line. It is kept, in case their code catches it."""
        scope = self.stack.scope()
        notes = "\n".join(filter(None, [note, scope.path and f"in the module `{scope.path}`"]))
        error = UserError(message, at=scope.location, key=key or None, note=notes, help=help)
        self.refusal = self.refusal or error
        raise error

    @property
    def in_region(self) -> bool:
        return self.graph is not self.main

    @contextmanager
    def region(self) -> Iterator[fx.Graph]:
        """Record into a graph of its own, whose nodes may for now use those of other graphs."""
        self.graph = fx.Graph()
        try:
            yield self.graph
        finally:
            self.graph = self.main

    def source(self, op: str, name: str, type: TensorType, **facts: Any) -> fx.Node:
        """A `placeholder` or `get_attr` node."""
        node = self.graph.create_node(op, name)
        node.meta.update({"type": type, "origin": self.origin, "gradient": False, **facts})
        return node

    def add(self, target: Any, args: Any, kwargs: Any, type: Any) -> fx.Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        inputs = [source.meta for source in data_inputs(node)]
        reasons = [meta["varies"] for meta in inputs if meta["varies"]]
        varies = min(reasons, key=lambda reason: reason not in INPUTS, default=None)
        if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
            varies = varies or "random numbers"
        gradient = (
            not self.in_region
            and any(meta["gradient"] for meta in inputs)
            and (isinstance(type, tuple) or type.dtype.is_floating_point or type.dtype.is_complex)
        )
        node.meta.update(type=type, origin=self.origin, gradient=gradient, varies=varies)
        return node

    def operator(self, overload: Overload, args: Any, kwargs: Any, type: Any) -> fx.Node:
        if takes_device(overload):  # Leave nothing to the defaults of the process that runs it.
            kwargs = {**kwargs, "dtype": type.dtype, "device": _CPU}
        node = self.add(overload, args, kwargs, type)
        fx.node.map_aggregate((node.args, node.kwargs), lambda arg: self._check(overload, arg))
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.add(operator.getitem, (node, index), {}, node.meta["type"][index])

    def detach(self, node: fx.Node) -> fx.Node:
        if not node.meta["gradient"] or self.in_region:
            return node
        detached = self.add(aten.detach.default, (node,), {}, node.meta["type"])
        detached.meta["gradient"] = False
        return detached

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        type = node.meta["type"]
        if type.dtype == dtype:
            return node
        return self.add(aten.to.dtype, (node, dtype), {}, TensorType(type.shape, dtype))

    def resize(self, overload: Overload, node: fx.Node, shape: tuple[int, ...]) -> fx.Node:
        """`reshape`, `expand` or `sum_to_size`, unless the node has that shape already."""
        type = node.meta["type"]
        if type.shape == shape:
            return node
        return self.add(overload, (node, shape), {}, TensorType(shape, type.dtype))

    def literal(self, tensor: torch.Tensor) -> fx.Node:
        if tensor.numel() == 0:
            return self.operator(aten.zeros.default, (tuple(tensor.shape),), {}, type_of(tensor))
        if tensor.numel() > MAX_LITERAL or tensor.is_complex():
            self.refuse(
                f"a {tensor.dtype} tensor of shape {list(tensor.shape)} cannot be written into "
                "the program",
                note=f"a tensor made from Python data may hold up to {MAX_LITERAL} real numbers",
                help="make it in `__init__` and keep it with `register_buffer`",
            )
        options = {"dtype": tensor.dtype, "device": _CPU}
        return self.add(torch.tensor, (tensor.tolist(),), options, type_of(tensor))

    def _check(self, overload: Overload, arg: Any) -> None:
        if isinstance(arg, torch.Generator):
            self.refuse(
                f"`{kind_of(overload)}` is given a generator of its own",
                help="leave `generator` out; the program seeds each random operator",
            )
        if isinstance(arg, complex):
            self.refuse(
                f"`{kind_of(overload)}` is given the complex number {arg}",
                help="build complex values with `torch.complex` or `torch.polar`",
            )
