"""Custom autograd.Functions. Each backward here is not the derivative, so losing it shows."""

import pytest
import torch
from torch.autograd.function import once_differentiable

from tests.trace.checks import Toy, assert_same_as_eager, ops_of


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return -ctx.strength * dy, None


reverse = Reverse.apply


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias, steps):
        gate = torch.sigmoid(x + bias)
        ctx.positive = x > 0
        y, best = reverse(x * gate, 2.0), x.argmax(-1)
        ctx.save_for_backward(x, gate, y)
        ctx.mark_non_differentiable(best)
        return y, "label", gate.exp(), best

    @staticmethod
    def backward(ctx, dy, _, dexp, dbest):
        x, gate, y = ctx.saved_tensors
        assert ctx.needs_input_grad == (True, True, False)
        dx = dy * gate + dexp * y
        dx[ctx.positive] = 0.5
        return dx, (dy * x).double(), None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=3.0):
        return x * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0], None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy * 5


class ThroughModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, module):
        ctx.module = module
        return module(x)

    @staticmethod
    def backward(ctx, dy):
        return dy @ ctx.module.weight.T, None


def test_a_function_bound_at_import_keeps_its_backward():
    assert_same_as_eager(Toy(lambda m, x: reverse(m.linear(x), 0.5)))


def test_results_are_the_outputs_and_what_else_the_backward_needs():
    def body(m, x):
        y, label, grown, best = Gate.apply(x, m.linear.bias, torch.arange(2))
        assert label == "label"
        return y + grown + best[..., None]

    (op,) = ops_of(assert_same_as_eager(Toy(body)), "function")
    forward, backward = op.regions
    assert (op.args[0], len(op.args[1:]), op.kwargs) == ("Gate", 3, {"outputs": 3})
    assert [value.dtype for value in op.results[3:]] == [torch.float32, torch.bool]
    types = [value.type for value in (*op.operands, *op.results, *op.results[:3])]
    assert [value.type for value in forward.inputs + forward.outputs] == types[:8]
    assert [value.type for value in backward.inputs] == types
    assert [value.type for value in backward.outputs] == types[:3]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="`apply` may take no keyword arguments")
def test_keyword_arguments():
    assert_same_as_eager(Toy(lambda m, x: reverse(m.linear(x), strength=0.5)))


def test_setup_context():
    (op,) = ops_of(assert_same_as_eager(Toy(lambda m, x: Scale.apply(x))), "function")
    assert len(op.results) == 1


def test_a_changed_input_is_seen_by_the_caller():
    def body(m, x):
        y = m.linear(x)
        DoubleInPlace.apply(y)
        return y

    assert_same_as_eager(Toy(body))


def test_weights_reached_by_a_side_door_get_no_gradient():
    graph = assert_same_as_eager(Toy(lambda m, x: ThroughModule.apply(x, m.linear)))
    assert graph.parameters["linear.weight"].role == "frozen"


def test_a_function_that_needs_no_backward_is_inlined():
    graph = assert_same_as_eager(Toy(lambda m, x: x * Scale.apply(m.table)))
    assert not ops_of(graph, "function")
