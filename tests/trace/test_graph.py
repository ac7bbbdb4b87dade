"""The form of the traced graph: roles, operators, origins and names."""

import torch
from torch import fx, nn

from shardwright.compiler.trace import trace, trace_fx
from shardwright.ir.graph import DEVICE
from tests.trace.checks import SHAPE, VOCAB, WIDTH, Toy, ops_of, traced


def test_roles():
    module = Toy(lambda m, x: x + m.table)
    module.head.bias.requires_grad_(False)
    graph = traced(module)
    assert {name: parameter.role for name, parameter in graph.parameters.items()} == {
        "embed.weight": "trainable",
        "linear.weight": "frozen",
        "linear.bias": "frozen",
        "head.weight": "trainable",
        "head.bias": "frozen",
        "table": "buffer",
    }
    assert list(graph.calls[0].weights) == ["embed.weight", "table", "head.weight", "head.bias"]


def test_casts_factories_and_identities():
    def body(m, x):
        x = x.float().to(x.device).contiguous()
        return (x.double() * torch.ones(WIDTH) + torch.tensor([[2]])).type_as(x)

    ops = ops_of(traced(Toy(body)))
    assert " ".join(op.kind for op in ops) == (
        "batch weight embedding to ones mul tensor add to weight weight linear"
    )
    assert ops[3].args[1:] == (torch.float64,)
    assert ops[4].kwargs == {"dtype": torch.float32, "device": DEVICE}
    assert (ops[6].args, ops[6].kwargs) == ((((2,),),), {"dtype": torch.int64, "device": DEVICE})


def double(argument):
    return argument * 2


def test_values_take_the_names_of_the_users_variables():
    def body(m, x):
        hidden = m.linear(x)
        gate, up = double(hidden.sin()).chunk(2, -1)
        merged = torch.cat([up, gate], -1)
        merged += 1
        return merged

    ops = ops_of(traced(Toy(body)))
    assert {op.kind: [value.name for value in op.results] for op in ops[5:-3]} == {
        "linear": ["hidden"],
        "sin": [""],
        "mul": [""],
        "chunk": ["gate", "up"],
        "cat": ["merged"],
        "add": ["merged"],
    }


def test_origins_name_the_module_as_its_caller_knows_it():
    shared = nn.Tanh()

    def body(m, x):
        for layer in m.layers:
            x = layer(x)
        return m.second(m.first(x))

    parts = {"first": nn.Sequential(shared), "second": nn.Sequential(shared)}
    graph = traced(Toy(body, layers=nn.ModuleList([nn.ReLU()] * 2), **parts))
    assert [op.origin.module for op in ops_of(graph, "tanh")] == ["first.0", "second.0"]
    assert [op.origin.module for op in ops_of(graph, "relu")] == ["layers.0", "layers.1"]
    origin = ops_of(graph, "relu")[0].origin
    line = body.__code__.co_firstlineno + 2
    assert (origin.file, origin.line, origin.text) == ("test_graph.py", line, "x = layer(x)")


def test_the_module_is_left_as_it_was():
    def body(m, x):
        m.kept = x
        return x

    module = Toy(body).to("meta")
    weight = module.head.weight
    trace(module, module, SHAPE)
    assert module.head.weight is weight
    assert not hasattr(module, "kept")


def test_the_fx_graph_runs():
    module = Toy(lambda m, x: m.linear(x).relu_().split(4, -1)[0].repeat(1, 1, 2))
    ids = torch.randint(VOCAB, SHAPE)
    graph = trace_fx(module, module, SHAPE)
    graph.lint()
    torch.testing.assert_close(fx.Interpreter(module, graph=graph).run(ids), module(ids))
