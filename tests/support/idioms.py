"""Attention and feed-forward layers in the less common spellings that people use."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.nets import HEADS, WIDTH, Stack

FEATURES = WIDTH // HEADS
LENGTH = 12


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


class Net(Stack):
    def __init__(self, idiom):
        super().__init__(lambda: Residual(globals()[idiom]()), depth=2)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.inner = nn.RMSNorm(WIDTH), inner

    def forward(self, x):
        return x + self.inner(self.norm(x))


class Attention(nn.Module):
    """`prepare` and `bias` work on [batch, heads, sequence, features]."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def prepare(self, x):
        return x

    def bias(self):
        return None

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.prepare(q), self.prepare(k), v, self.bias())
        return self.out(y.transpose(1, 2).flatten(2))


class IndexedBias(Attention):
    def __init__(self):
        super().__init__()
        self.table = parameter(LENGTH, HEADS)

    def bias(self):
        positions = torch.arange(LENGTH)
        return self.table[(positions[:, None] - positions).abs()].permute(2, 0, 1)


class ComplexRotary(Attention):
    """With learnt frequencies, so that a gradient flows into the complex table too."""

    def __init__(self):
        super().__init__()
        self.frequencies = parameter(FEATURES // 2)

    def turn(self, pairs):
        angles = torch.arange(LENGTH)[:, None] * self.frequencies
        return pairs * torch.polar(torch.ones_like(angles), angles)

    def prepare(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(self.turn(pairs)).flatten(3)


class ComplexSquare(ComplexRotary):
    def turn(self, pairs):
        return super().turn(pairs) ** 2


class WrittenInParts(Attention):
    def prepare(self, x):
        swapped, shifted = torch.empty_like(x), x.new_empty(x.shape)
        swapped[..., ::2], swapped[..., 1::2] = -x[..., 1::2], x[..., ::2]
        shifted[:, :, :1], shifted[:, :, 1:] = 0.5, x[:, :, :-1]
        return swapped + shifted


class LearntFirstKey(Attention):
    def __init__(self):
        super().__init__()
        self.first = parameter(HEADS, 1, FEATURES)

    def prepare(self, x):
        return torch.cat([self.first.repeat(len(x), 1, 1, 1), x[:, :, 1:].tile(1)], 2)


class MultiQuery(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, WIDTH + 2 * FEATURES), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (HEADS + 2, -1))
        parts = heads[..., :-2, :], heads[..., [-2], :], heads[..., [-1], :]
        y = F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.steps = nn.Sequential(nn.GLU(), nn.GroupNorm(HEADS, WIDTH), nn.PReLU(WIDTH))

    def forward(self, x):
        return self.down(self.steps(self.up(x).flatten(0, 1))).view_as(x)


class Contractions(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = parameter(HEADS, WIDTH, FEATURES), parameter(FEATURES, WIDTH, HEADS)

    def forward(self, x):
        hidden = torch.einsum("...d,hde", x, self.up).tanh()  # e comes before h
        return torch.tensordot(hidden, self.down, ([3, 2], [2, 0]))


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Conv1d(WIDTH, 9, 3, padding=1), nn.Conv1d(9, WIDTH, 1)

    def forward(self, x):
        return self.down(self.up(x.mT).sigmoid()).mT
