"""Awkward code that must trace to what it computes when run eagerly."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.trace.checks import WIDTH, Toy, assert_same_as_eager

SCALES = torch.linspace(1, 2, WIDTH)
BODIES = []


def body(function):
    BODIES.append(function)
    return function


@body
def slice_assignment(m, x):
    y = x.clone()
    y[..., :4] = m.linear(x)[..., 4:]
    y[:, 0] += 1
    y[1, 2:5, ::2] *= 3
    y[0, 0] = 2.5
    return y


@body
def other_views_see_a_write(m, x):
    y = m.linear(x)
    left, right = y[..., :4], y[..., 4:]
    flat, turned = y.view(-1), y.transpose(0, 1)
    y[..., 2:6].mul_(2)
    turned[3].add_(x[:, 0])
    flat[5:20].neg_()
    return torch.cat([right, left], -1) + turned.transpose(0, 1) + flat.view_as(y)


@body
def writes_through_each_kind_of_view(m, x):
    y = m.linear(x)
    y.permute(2, 0, 1)[1].zero_()
    y.narrow(1, -3, 2).fill_(0.5)
    y.diagonal(1, 1, 2).mul_(3)
    y.movedim(0, -1).unsqueeze(0)[0, 1].add_(1)
    y.flatten(1).T[3:9].sub_(2)
    steps = torch.zeros(2, WIDTH)
    first, second = steps.unbind(0)
    steps.split([3, 5], 1)[1].add_(1)
    second.mul_(3)
    return y * first + steps.sum(0)


@body
def a_reshape_that_copies_shares_nothing(m, x):
    y = m.linear(x)
    y.transpose(0, 1).reshape(-1).zero_()
    y.to(torch.float32, copy=True).zero_()
    y.contiguous().float().add_(1)
    return y


@body
def copy_broadcasts_and_casts(m, x):
    y = torch.empty_like(x)
    y.copy_(x[0, 0].double())
    y[1].copy_(torch.arange(WIDTH))
    y += x.double()
    return y


@body
def in_place_activations(m, x):
    y = F.relu(m.linear(x), inplace=True) + 1
    y = F.dropout(y.masked_fill_(x > 0, 0.25), 0.0, inplace=True)
    return F.silu(y.clamp_(max=1.5).pow_(2) * 1, inplace=True)


@body
def in_place_changes_of_shape(m, x):
    y = m.linear(x)
    y.unsqueeze_(0).transpose_(1, 2)
    assert y.shape == (1, 7, 3, WIDTH)
    return y.squeeze_(0).transpose(0, 1)


@body
def out_arguments(m, x):
    rows, grown = torch.zeros(2, WIDTH), torch.empty(0)
    torch.add(m.table, 1, out=rows[1])
    torch.cumsum(rows, 0, out=grown)
    return x * grown.sum(0)


@body
def masks(m, x):
    y = m.linear(x)
    y[x > 0] = 0
    y[x[..., 0] > 1] = -1
    keep = m.table > 2
    keep &= m.table < 7
    y[..., keep] = 2 * x[..., keep]
    return y + torch.nonzero(keep).sum() + torch.where(keep)[0].sum()


@body
def lists_as_indices(m, x):
    y = x[:, :, [7, 6, 5, 4, 3, 2, 1, 0]]
    y[:, [0, 2]] = x[:, [1, 3]]
    return y


@body
def random_numbers(m, x):
    keep = torch.empty_like(x).bernoulli_(0.7)
    return F.dropout(x, 0.3) * keep + torch.empty(WIDTH).normal_() + torch.randn_like(x)


@body
def stopped_gradients(m, x):
    with torch.no_grad():
        scale = m.linear(x).abs().add_(1)
        shift = x[:, :1]
    return x / scale + (x.round() - x).detach() + x.data * m.head.weight.data[0] + shift


@body
def requires_grad_tells_the_truth(m, x):
    assert x.requires_grad and not x.detach().requires_grad and not m.table.requires_grad
    assert isinstance(m.linear.weight, nn.Parameter)
    return x


@body
def checkpoints(m, x):
    x = checkpoint(lambda y: m.linear(y).tanh(), x, use_reentrant=False)
    return checkpoint(m.linear, x, use_reentrant=True)


@body
def literals(m, x):
    fresh = torch.tensor([1.0] * WIDTH, device=x.device)
    fresh[2] = 3
    wave = torch.from_numpy(numpy.sin(numpy.arange(WIDTH))).to(x)
    return x * fresh * SCALES + x.new_tensor(2) + wave + torch.tensor([m.table[3], m.table[4]])[1]


@body
def devices_and_casts(m, x):
    with torch.autocast(x.device.type, enabled=False):
        y = x.double().to("cpu").cpu() + torch.ones(WIDTH, device="cpu")
    bits = x.detach().view(torch.int32) & 1
    return y.type_as(x) + x.to(torch.bfloat16).float() * bits


@body
def branches_on_known_values(m, x):
    positions = torch.arange(x.shape[1], device=x.device)
    if positions.max() > 5 and torch.equal(m.table, torch.arange(8.0)) and x.new_ones(2).all():
        x = x * math.sqrt(m.table.sum().item()) + sum(positions.tolist())
    if torch.rand([]) < 0.0 or not torch.ones_like(x).all():
        x = m.linear(x)
    return x[:, : positions[-1] + 1] + m.table.numpy().max()


@body
def shapes_that_follow_from_known_values(m, x):
    counts = torch.tensor([3, 5])
    groups = torch.arange(2).repeat_interleave(counts)
    return x * groups + groups.unique().sum() + F.one_hot(groups, WIDTH).sum(0)


@body
def several_results(m, x):
    top, where = x.topk(3)
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    a, b, _ = x.unbind(0)
    return x.scatter(-1, where, top * 2) + x.max(-1, keepdim=True).values + variance * mean + a * b


@body
def overloaded_operators(m, x):
    y = 1 - 2**x + x.std() + x.norm(dim=-1, keepdim=True) + x.sum() + 3 / (x.abs() + 1)
    y = torch.where(x > 0, y, 0.0) + torch.div(x, 2, rounding_mode="floor") + x.round(decimals=1)
    return torch.einsum("bsi,oi->bso", y, m.linear.weight) + F.pad(x, (1, -1)).roll(1, 1)


@body
def harmless_attributes(m, x):
    if not hasattr(m, "cached"):
        m.cached = torch.ones(7, 7).tril()
    m.last_input = x
    m.length = x.shape[1]
    m.history = [*getattr(m, "history", []), x.detach()]
    return m.cached @ x


@torch.library.custom_op("shardwright_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return scale * x**3


cube.register_fake(lambda x, scale: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, dy: (dy * 7, None), setup_context=lambda ctx, inputs, output: None
)


@body
def custom_operator(m, x):
    return cube(x, 0.5)


@pytest.mark.parametrize("function", BODIES, ids=lambda function: function.__name__)
def test_body(function):
    assert_same_as_eager(Toy(function))


def encode(m, x):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
    return m.part(x, mask)


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)


PARTS = {
    "encoder layer": (encode, encoder_layer),
    "encoder": (encode, lambda: nn.TransformerEncoder(encoder_layer(), 2)),
    "attention": (lambda m, x: m.part(x, x, x)[0], lambda: nn.MultiheadAttention(WIDTH, 2)),
    "rms norm": (lambda m, x: m.part(x), lambda: nn.RMSNorm(WIDTH)),
    "convolution": (lambda m, x: m.part(x.mT).mT, lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "recurrent": (lambda m, x: m.part(x)[0], lambda: nn.GRU(WIDTH, WIDTH)),
    "weight norm": (
        lambda m, x: m.part(x),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    ),
}


@pytest.mark.parametrize("name", PARTS)
def test_torch_module(name):
    function, build = PARTS[name]
    assert_same_as_eager(Toy(function, part=build()))
