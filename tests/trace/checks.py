"""Compares a traced graph with the module that it came from."""

import copy

import torch
from torch import nn

from shardwright.compiler.trace import trace
from shardwright.ir import aten
from tests.support.interpreter import interpret

SHAPE = (3, 7)
VOCAB = 11
WIDTH = 8
OWN_KINDS = {"batch", "weight", "to", "bitcast", "tensor", "function"}


class Toy(nn.Module):
    """An embedding, `body(self, x)` and a head. Keywords become its members."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.register_buffer("table", torch.arange(float(WIDTH)))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, ids):
        return self.head(self.body(self, self.embed(ids)))


def call(module, ids):
    return module(ids)


def traced(module, forward=call, shape=SHAPE):
    twins = {id(b): b.to("meta") for b in module.buffers()}
    twins |= {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in module.parameters()}
    on_meta = copy.deepcopy(module, twins).train()
    return trace(lambda ids: forward(on_meta, ids), on_meta, shape, dict(module.named_buffers()))


def ops_of(graph, kind=None):
    return [op for op in graph.blocks["model"].forward.ops if kind in (None, op.kind)]


def check_region(region):
    """It is closed and functional, and each ATen operator has the types that the IR infers."""
    defined = set(region.inputs)
    for op in region.ops:
        assert defined >= set(op.operands)
        defined.update(op.results)
        assert not op.kind.endswith("_") or op.kind.endswith("__")
        if op.kind not in OWN_KINDS:
            assert aten.infer(op.kind, op.args, op.kwargs) == tuple(r.type for r in op.results)
        for inner in op.regions:
            assert not {"weight", "detach", "function"} & {op.kind for op in inner.ops}
            check_region(inner)
    assert defined >= set(region.outputs)


def assert_same_as_eager(module, forward=call):
    """Logits, gradients and the set of parameters that get one. Returns the graph."""
    graph = traced(module.train(), forward)
    check_region(graph.blocks["model"].forward)
    ids = torch.randint(VOCAB, SHAPE, generator=torch.Generator().manual_seed(0))
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())

    def outcome(run):
        torch.manual_seed(1)
        module.zero_grad()
        logits = run()
        logits.backward(torch.linspace(-1, 1, logits.numel()).view_as(logits).sin())
        return logits, {name: p.grad for name, p in module.named_parameters() if p.grad is not None}

    actual = outcome(lambda: interpret(graph, tensors, ids))
    expected = outcome(lambda: forward(module, ids))
    torch.testing.assert_close(actual, expected)
    trainable = {name for name, p in graph.parameters.items() if p.role == "trainable"}
    assert trainable == set(expected[1])
    return graph
