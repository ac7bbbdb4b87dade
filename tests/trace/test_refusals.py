import collections
import contextlib
import random

import numpy
import pytest
import torch
from torch import nn

from shardwright.compiler.trace import trace
from shardwright.ir.diagnostics import UserError
from tests.trace.checks import SHAPE, Toy, traced

OUTSIDE = torch.zeros(8)
UNREGISTERED = torch.zeros(8, requires_grad=True)


def refusal(module):
    with pytest.raises(UserError) as caught:
        traced(module)
    return caught.value


class Clip(nn.Module):
    def forward(self, x):
        if x.abs().max() > 10:
            x = x / 10
        return x


def test_a_branch_on_an_activation():
    line = Clip.forward.__code__.co_firstlineno + 1
    assert str(refusal(Toy(lambda m, x: m.clip(x), clip=Clip()))).splitlines() == [
        "error: the model reads the value of a tensor that depends on the token ids",
        f"  --> {__file__}:{line}",
        "   |",
        f"{line} |         if x.abs().max() > 10:",
        (
            "   = note: the program runs the same operators in every step, so Python code can "
            "only branch on values that are known when compiling"
        ),
        "           in the module `clip`",
        "   = help: compute both cases and choose with `torch.where`, or remove the test",
    ]


def swallow(m, x):
    with contextlib.suppress(Exception):
        x = x * x.sum().item()
    return x


class Scribble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.zero_() + 1


VALUE = "the model reads the value of a tensor that depends on "
SHAPE_OF = "the shape of {} depends on the token ids"
BEHIND = "a tensor that carries a gradient is changed behind autograd's back"
CASES = [
    (lambda m, x: x * len(x.tolist()), VALUE + "the token ids"),
    (lambda m, x: x * m.head.bias[0].item(), VALUE + "the parameter `head.bias`"),
    (lambda m, x: x if torch.rand([]) < 0.5 else -x, VALUE + "random numbers"),
    (lambda m, x: x if torch.ones(2**15, 2**15).any() else -x, "the model reads a value that is"),
    (lambda m, x: x[x > 0], SHAPE_OF.format("a selection by a mask")),
    (lambda m, x: x.nonzero(), SHAPE_OF.format("`nonzero`")),
    (lambda m, x: x.unique(), SHAPE_OF.format("`_unique2`")),
    (lambda m, x: x.masked_select(x > 0), SHAPE_OF.format("`masked_select`")),
    (lambda m, x: torch.where(x > 0), SHAPE_OF.format("`where`")),
    (lambda m, x: x + m.table.add_(1), "the forward changes the buffer `table`"),
    (lambda m, x: x + m.table[:2].zero_(), "the forward changes the buffer `table`"),
    (lambda m, x: x + m.table.copy_(m.table + 1), "the forward changes the buffer `table`"),
    (lambda m, x: setattr(m, "table", m.table + 1), "the forward changes the buffer `table`"),
    (lambda m, x: m.head.bias.data.clamp_(0), "the forward changes the parameter `head.bias`"),
    (lambda m, x: nn.Linear(8, 8)(x), "the forward changes a module's `weight`"),
    (lambda m, x: x + OUTSIDE.add_(1), "the forward changes a tensor that was made outside it"),
    (lambda m, x: x + UNREGISTERED, "a tensor of shape [8] is neither a parameter nor a buffer"),
    (lambda m, x: x.data.round_(), BEHIND),
    (lambda m, x: torch.no_grad()(x.mul_)(2), BEHIND),
    (lambda m, x: setattr(x, "data", x.round()), "an assignment to `.data` cannot be traced"),
    (lambda m, x: x.unfold(1, 2, 1).zero_(), "a write through the result of `unfold`"),
    (lambda m, x: Scribble.apply(x), "`Scribble` changes an input that it does not return"),
    (lambda m, x: x.sum().backward(), "the model calls `backward` itself"),
    (lambda m, x: x.register_hook(print), "a hook on a tensor would never run"),
    (lambda m, x: x.as_strided((2,), (3,)), "`as_strided` depends on how a tensor lies in memory"),
    (lambda m, x: torch.autocast("cpu")(m.linear)(x), "the model turns `torch.autocast` on"),
    (lambda m, x: torch.rand(8, generator=torch.Generator()), "`rand` is given a generator"),
    (lambda m, x: x if random.random() < 0.5 else -x, "the model draws a random number in Python"),
    (lambda m, x: x * numpy.random.rand(), "the model draws a random number in Python"),
    (lambda m, x: m.missing(x), "the model's forward failed with AttributeError: 'Toy' object"),
    (lambda m, x: m.linear(x[..., :3]), "the model's forward failed with RuntimeError: "),
]


@pytest.mark.parametrize(("body", "message"), CASES, ids=[message for _, message in CASES])
def test_refused_at_the_users_line(body, message):
    error = refusal(Toy(body))
    assert error.message.startswith(message)
    (place,) = error.locations
    assert (place.file, place.line) == (__file__, body.__code__.co_firstlineno)


def test_a_refusal_that_the_model_catches_still_counts():
    assert "x.sum().item()" in refusal(Toy(swallow)).locations[0].text


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics(norm):
    error = refusal(Toy(lambda m, x: m.norm(x), norm=norm(7, track_running_stats=True)))
    assert error.message.startswith("the forward changes the buffer `norm.")


def test_a_backward_hook():
    def halve(module, inputs, outputs):
        return (inputs[0] / 2,)

    module = Toy(lambda m, x: m.linear(x))
    module.linear.register_full_backward_hook(halve)
    error = refusal(module)
    assert error.message == "a backward hook on `linear` would never run"
    assert "def halve" in error.locations[0].text


def warm_up(m, x):
    m.step += 1
    return x * min(1, m.step / 100)


def remember(m, x):
    previous, m.step = m.step, x.detach()
    return x + previous


@pytest.mark.parametrize("body", [warm_up, remember])
def test_state_that_carries_over_to_the_next_call(body):
    assert refusal(Toy(body, step=0)).note == "its forward changes `step`"


def test_a_counter_that_could_switch_later_steps():
    def warm_up(m, x):
        m.step += 1
        return x if m.step < 100 else 3 * x

    assert "counts its calls" in refusal(Toy(warm_up, step=0)).message


@pytest.mark.parametrize("memory", [lambda: [0], lambda: {0: 0}, lambda: collections.UserList([0])])
def test_a_memory_of_the_last_batch_inside_a_container(memory):
    def remember(m, x):
        x = x + m.memory[0]
        m.memory[0] = x.detach()
        return x

    assert refusal(Toy(remember, memory=memory())).note.startswith("its forward changes `memory.")


def test_a_branch_on_a_buffer_whose_value_is_not_given():
    module = Toy(lambda m, x: x * m.table[0].item()).to("meta")
    with pytest.raises(UserError, match="depends on the buffer `table`"):
        trace(module, module, SHAPE)


@pytest.mark.parametrize(
    ("result", "found"),
    [
        (lambda logits: (logits, None), "a value of type tuple"),
        (lambda logits: logits[:, -1], "a torch.float32 tensor of shape [3, 11]"),
        (lambda logits: logits.long(), "a torch.int64 tensor of shape [3, 7, 11]"),
    ],
)
def test_a_result_that_is_not_logits(result, found):
    with pytest.raises(UserError) as caught:
        traced(Toy(lambda m, x: x), lambda module, ids: result(module(ids)))
    assert caught.value.message == f"the model returns {found}, not logits"
