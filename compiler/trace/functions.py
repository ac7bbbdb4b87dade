"""Traces a custom `autograd.Function` as one node that holds its forward and its backward."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx
from torch.autograd.function import FunctionCtx

from shardwright.compiler.trace import constants, memory
from shardwright.compiler.trace.builder import aten
from shardwright.compiler.trace.private import untraced
from shardwright.compiler.trace.recorder import Recorder
from shardwright.compiler.trace.tensor import Traced


@dataclass(frozen=True)
class Function:
    """The `function` entry in such a node's meta."""

    name: str
    outputs: int
    forward: fx.Graph
    """From the tensor inputs to the outputs, followed by what else the backward needs."""
    backward: fx.Graph
    """From the inputs, the forward's results and the outputs' gradients to the inputs' ones."""


class Context(FunctionCtx):
    to_save: Any = ()
    non_differentiable: Any = ()

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(x, Traced) and x.requires_grad for x in args)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def apply(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `function.apply`."""
    builder = recorder.builder
    if function is torch.utils.checkpoint.CheckpointFunction:
        run, _, *operands = args  # What to recompute is the strategy's choice.
        return run(*operands)
    if kwargs:
        args = _by_position(function, args, kwargs)
    builder.locate()
    with untraced():
        args = tuple(recorder.adopt(x) if isinstance(x, torch.Tensor) else x for x in args)
    context = Context(args)
    needs_backward = torch.is_grad_enabled() and any(context.needs_input_grad)
    if builder.in_region or not needs_backward or function.__module__ == "torch.utils.checkpoint":
        return _run_forward(function, context, args)
    return _Call(recorder, function, context, args).record()


def _takes_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def _by_position(function: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    context = [None] * _takes_context(function)
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"{function.__name__}.forward has keyword-only arguments")
    return bound.args[len(context) :]


@torch.no_grad()
def _run_forward(function: Any, context: Context, args: Sequence[Any]) -> Any:
    if _takes_context(function):
        return function.forward(context, *args)
    returned = function.forward(*args)
    function.setup_context(context, tuple(args), returned)
    return returned


class _Call:
    """One call of a function. Both halves are recorded in open graphs and then closed."""

    def __init__(self, recorder: Recorder, function: Any, context: Context, args: Any) -> None:
        self.recorder, self.builder = recorder, recorder.builder
        self.function, self.context, self.args = function, context, args

    def record(self) -> Any:
        builder = self.builder
        given = _tensors(self.args)
        operands = [tensor.node for tensor in given]
        with builder.region() as forward:
            inner = [self._input(x) if isinstance(x, Traced) else x for x in self.args]
            inputs = [tensor.node for tensor in _tensors(inner)]
            returned = _run_forward(self.function, self.context, inner)
            items = self._adopt(returned)
            outputs = [tensor.node for tensor in _tensors(items)]
            written = self._written(given, _tensors(inner), inputs, items)
        with builder.region() as backward:
            seeds = [self._seed(x) if isinstance(x, Traced) else None for x in items]
            seed_nodes = [tensor.node for tensor in _tensors(seeds)]
            gradients = self._run_backward(seeds, inputs)
            # Tensors that reach the function by a side door become inputs without a gradient.
            captured = _used_from(builder.main, [forward, backward], outputs + gradients)
            gradients += [self._zeros(node) for node in captured]

        inputs += captured
        saved = _used_from(forward, [backward], gradients)
        results = outputs + [node for node in saved if node not in inputs + outputs]
        traced = Function(
            self.function.__name__,
            len(outputs),
            _closed(forward, inputs, results),
            _closed(backward, inputs + results + seed_nodes, gradients),
        )
        for graph in (backward, forward):
            for node in reversed(graph.nodes):
                graph.erase_node(node)

        builder.locate()
        operands += [builder.detach(node) for node in captured]
        call = builder.add(
            self.function.apply, operands, {}, tuple(x.meta["type"] for x in results)
        )
        call.meta["function"] = traced
        indices = iter(range(len(outputs)))
        items = [
            self._output(builder.item(call, next(indices)), x, written.get(id(x)))
            if isinstance(x, Traced)
            else x
            for x in items
        ]
        return tuple(items) if isinstance(returned, tuple) else items[0]

    def _input(self, tensor: Traced) -> Traced:
        outer = tensor.node
        node = self.builder.source("placeholder", "input", outer.meta["type"], varies=None)
        if constants.is_known(outer):
            node.meta["value"] = tensor.value()
        else:
            node.meta["varies"] = outer.meta["varies"] or "a very large tensor"
        return Traced.of(self.builder, node, tensor.stride())

    def _seed(self, output: Traced) -> Traced:
        type = output.node.meta["type"]
        node = self.builder.source("placeholder", "gradient", type, varies="a gradient")
        return Traced.of(self.builder, node)

    def _adopt(self, returned: Any) -> list[Any]:
        self.builder.locate()
        items = returned if isinstance(returned, tuple) else (returned,)
        with untraced():
            return [self.recorder.adopt(x) if isinstance(x, torch.Tensor) else x for x in items]

    def _written(
        self, given: list[Traced], inner: list[Traced], inputs: list[fx.Node], items: list[Any]
    ) -> dict[int, Traced]:
        """The caller's tensors that the forward changed, by the id of the output that holds it."""
        written = {}
        for outer, tensor, before in zip(given, inner, inputs, strict=True):
            if tensor.node is before:
                continue
            if outer.slot.owner:
                memory.refuse_state(self.builder, outer.slot.owner)
            if not any(tensor is item for item in items):
                self.builder.refuse(
                    f"`{self.function.__name__}` changes an input that it does not return",
                    help="work on a `.clone()`, or return it and call `ctx.mark_dirty`",
                )
            written[id(tensor)] = outer
        return written

    def _run_backward(self, seeds: list[Any], inputs: list[fx.Node]) -> list[fx.Node]:
        function = self.function
        overrides_vjp = function.vjp is not torch.autograd.Function.vjp
        with torch.no_grad():
            returned = (function.vjp if overrides_vjp else function.backward)(self.context, *seeds)
        items = self._adopt(tuple(returned) if isinstance(returned, list) else returned)
        if len(items) < len(self.args) or any(x is not None for x in items[len(self.args) :]):
            raise RuntimeError(
                f"{function.__name__}.backward returned {len(items)} gradients "
                f"for {len(self.args)} inputs"
            )
        gradients = [x for x, arg in zip(items, self.args, strict=False) if isinstance(arg, Traced)]
        return [self._fitted(x, node) for x, node in zip(gradients, inputs, strict=True)]

    def _fitted(self, gradient: Traced | None, input: fx.Node) -> fx.Node:
        """A gradient, summed and cast to its input's type."""
        if gradient is None:
            return self._zeros(input)
        type = input.meta["type"]
        with untraced():
            summed = self.recorder.call(aten.sum_to_size.default, gradient, list(type.shape))
        return self.builder.cast(summed.node, type.dtype)

    def _zeros(self, like: fx.Node) -> fx.Node:
        return self.builder.operator(aten.zeros_like.default, (like,), {}, like.meta["type"])

    def _output(self, node: fx.Node, inner: Traced, written: Traced | None) -> Traced:
        if any(inner is tensor for tensor in self.context.non_differentiable):
            node = self.builder.detach(node)
        if written is None:
            return Traced.of(self.builder, node, inner.stride())
        with untraced():
            written.assign(node)
        return written


def _tensors(items: Sequence[Any]) -> list[Traced]:
    return [item for item in items if isinstance(item, Traced)]


def _used_from(owner: fx.Graph, graphs: list[fx.Graph], outputs: list[fx.Node]) -> list[fx.Node]:
    used = [x for graph in graphs for node in graph.nodes for x in node.all_input_nodes]
    return [node for node in dict.fromkeys(used + outputs) if node.graph is owner]


def _closed(graph: fx.Graph, inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    """A copy of `graph` that takes `inputs` as placeholders and refers to nothing else."""
    closed = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for index, node in enumerate(inputs):
        placeholder = closed.placeholder(f"input_{index}")
        placeholder.meta.update(node.meta)
        copies.setdefault(node, placeholder)
    for node in graph.nodes:
        if node.op != "placeholder":
            copies[node] = closed.node_copy(node, copies.__getitem__)
    closed.output(tuple(copies[node] for node in outputs))
    return closed
