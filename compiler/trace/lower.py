"""From the traced fx graph to the IR."""

import operator
from typing import Any

import torch
from torch import fx, nn

from shardwright.compiler.trace.builder import aten, data_inputs
from shardwright.compiler.trace.experts import experts
from shardwright.compiler.trace.watch import watch
from shardwright.ir.aten import kind_of, normalize, type_of
from shardwright.ir.graph import DEVICE, Block, Call, Graph, Op, Parameter, Region, Role, Value
from shardwright.passes.experts.activation import elementwise

_OWN_KINDS = {
    aten.to.dtype: "to",
    aten.view.dtype: "bitcast",
    aten.detach.default: "detach",
    watch: "watch",
}


def lower(graph: fx.Graph, module: nn.Module) -> Graph:
    """One block, called once, that holds the whole forward."""
    region = _Lowering(is_model=True).region(graph)
    used = [op.args[0] for op in region.ops if op.kind == "weight"]
    trained = _reached_by_gradient(graph)
    types = {node.target: node.meta["type"] for node in graph.find_nodes(op="get_attr")}
    parameters = {}
    for name, _ in module.named_parameters():
        # PyTorch's optimizers leave alone a parameter that gets no gradient, weight decay and all.
        role: Role = "trainable" if name in trained else "frozen"
        parameters[name] = Parameter(name, types[name], role)
    for name, buffer in module.named_buffers():
        parameters[name] = Parameter(name, type_of(buffer), "buffer")
    call = Call("model", "model", weights={name: name for name in used})
    return Graph(parameters, {"model": Block("model", {"forward": region})}, (call,))


def _reached_by_gradient(graph: fx.Graph) -> set[Any]:
    reached = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in reached:
            reached.update(source for source in data_inputs(node) if source.meta["gradient"])
    return {node.target for node in reached if node.op == "get_attr"}


class _Lowering:
    def __init__(self, *, is_model: bool) -> None:
        self.is_model = is_model
        self.inputs: list[Value] = []
        self.ops: list[Op] = []
        self.values: dict[fx.Node, Any] = {}

    def region(self, graph: fx.Graph) -> Region:
        for node in graph.nodes:
            if node.op == "placeholder":
                self._placeholder(node)
            elif node.target is operator.getitem:
                self._item(node)
            elif node.op == "call_function":
                self._call(node)
        returned = self._arguments(graph.output_node(), graph.output_node().args[0])
        outputs = returned if isinstance(returned, tuple) else (returned,)
        return Region(tuple(self.inputs), tuple(self.ops), outputs)

    def _placeholder(self, node: fx.Node) -> None:
        value = self.values[node] = Value(node.meta["type"], node.meta.get("name", ""))
        if self.is_model:
            self.ops.append(Op("batch", (node.target,), {}, (value,)))
        else:
            self.inputs.append(value)

    def _item(self, node: Any) -> None:
        call, index = node.args
        value = self.values[node] = self.values[call][index]
        value.name = node.meta.get("name", "")

    def _call(self, node: fx.Node) -> None:
        args, kwargs = self._arguments(node, (node.args, node.kwargs))
        type = node.meta["type"]
        if isinstance(type, tuple):
            self.values[node] = [item and Value(item) for item in type]
            results = tuple(filter(None, self.values[node]))
        else:
            self.values[node] = Value(type, node.meta.get("name", ""))
            results = (self.values[node],)
        regions: tuple[Region, ...] = ()
        if function := node.meta.get("function"):
            kind, args, kwargs = "function", (function.name, *args), {"outputs": function.outputs}
            halves = function.forward, function.backward
            regions = tuple(_Lowering(is_model=False).region(half) for half in halves)
        elif node.target is experts:
            kind, regions = "experts", (_Lowering(is_model=False).region(node.meta["activation"]),)
        elif node.target is torch.tensor:
            kind, args, kwargs = "tensor", as_tuples(args), {"dtype": type.dtype, "device": DEVICE}
        elif node.target in _OWN_KINDS:
            kind, kwargs = _OWN_KINDS[node.target], {}
        else:
            kind = kind_of(node.target)
            args, kwargs = normalize(node.target, args, kwargs)
        op = Op(kind, args, dict(kwargs), results, node.meta["origin"], regions)
        self.ops.append(elementwise(op) if kind == "experts" else op)

    def _arguments(self, user: fx.Node, arguments: Any) -> Any:
        def value_of(node: fx.Node) -> Any:
            if node not in self.values:  # A weight enters right before its first use.
                weight = self.values[node] = Value(node.meta["type"])
                origin = user.meta.get("origin", node.meta["origin"])
                self.ops.append(Op("weight", (node.target,), {}, (weight,), origin))
            return self.values[node]

        return fx.map_arg(arguments, value_of)


def as_tuples(data: Any) -> Any:
    return tuple(map(as_tuples, data)) if isinstance(data, list | tuple) else data
