"""Layers that were written for fp32 and autocast, with no thought for 16-bit parameters."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.nets import HEADS, WIDTH, Mlp, Stack


class Net(Stack):
    def __init__(self, layer):
        super().__init__(globals()[layer], depth=2)


class Tables(Mlp):
    """fp32 tables meet a norm, a linear, a convolution, a matmul and attention."""

    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.outer(torch.arange(32.0), torch.rand(WIDTH)).sin())
        self.conv, self.groups = nn.Conv1d(WIDTH, WIDTH, 1), nn.GroupNorm(HEADS, WIDTH)

    def forward(self, x):
        length = x.shape[1]
        x = super().forward(x + 0.1 * self.waves[:length])
        x = x + 0.1 * self.conv(self.groups(x.mT)).mT
        heads = self.up(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        mask = torch.full((length, length), torch.finfo(torch.float32).min).triu(1)
        heads = F.scaled_dot_product_attention(heads, heads + torch.zeros(1), heads, mask)
        mixed = (torch.ones(length, length).tril() / length) @ heads
        return x + self.down(mixed.transpose(1, 2).flatten(2))


class Writes(Mlp):
    """Operators that want one dtype, and get two."""

    def forward(self, x):
        y = self.down(self.up(self.norm(x)))
        rows = torch.arange(x.shape[1]).flip(0)
        total = torch.zeros(x.shape).index_add(1, rows, y.float())
        total[:, :2] = y[:, :2]
        total += y
        return torch.lerp(x, total, 0.25) + torch.fft.fft(x).real / WIDTH


class Overflows(Mlp):
    """Squares, exponentials and their sums are far beyond fp16's 65504."""

    def forward(self, x):
        hidden = self.up(self.norm(x))
        large = 2000 * hidden
        unit = large / (large.pow(2).sum(-1, keepdim=True) + 1).sqrt()
        weights = (hidden + 15).exp()
        return x + self.down(unit + weights / weights.cumsum(1))


class HiddenRows(Mlp):
    """The first position sees nothing, and scores are low enough to overflow the mask."""

    def forward(self, x):
        hidden = self.up(self.norm(x))
        scores, future = hidden @ hidden.mT / WIDTH, torch.ones(x.shape[1], x.shape[1]).triu() > 0
        lowest = torch.zeros_like(future, dtype=x.dtype).masked_fill(
            future, torch.finfo(x.dtype).min
        )
        added = (scores - 20 + lowest).softmax(-1) * ~future
        filled = scores.masked_fill(future, -1e9).softmax(-1)
        return x + self.down((added + filled) @ hidden)


class OnPurpose(Mlp):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            hidden = self.up(self.norm(x).float())
        return x + self.down(hidden.tanh())


class Slopes(Mlp):
    """Integer positions meet a learnt table, whose dtype PyTorch would give them."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.rand(2, WIDTH // 2))

    def forward(self, x):
        positions = torch.arange(x.shape[1])[:, None]
        return super().forward(x + (positions * self.frequencies.flatten()).sin())


LAYERS = ["Tables", "Writes", "Overflows", "HiddenRows", "OnPurpose", "Slopes"]
