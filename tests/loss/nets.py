"""Models that run on any length, with the ways in which people tell them of positions."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.nets import HEADS, WIDTH, Mlp, Stack

CONTEXT = 16


class HandWrittenLayer(Mlp):
    """Heads merged with samples, a learnt bias for each pair of places, and learnt rotations."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(HEADS, CONTEXT, CONTEXT))
        self.frequencies = nn.Parameter(torch.randn(WIDTH // HEADS))
        self.register_buffer("visible", torch.ones(CONTEXT, CONTEXT).tril())

    def forward(self, x, is_word):
        samples, length, _ = x.shape
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)
        v = v * (torch.arange(length)[:, None] * self.frequencies).cos()
        scores = torch.bmm(q, k.mT).masked_fill(self.visible[:length, :length] == 0, -math.inf)
        scores = scores.unflatten(0, (samples, HEADS)) + self.bias[:, :length, :length]
        # From the tokens in one dimension and from the places in the other.
        scores = scores + is_word[:, None, None, :] * torch.arange(length)[:, None] / 4
        scores = scores - scores.max(-1, keepdim=True).values.detach()
        weights = scores.softmax(-1) * scores.logsumexp(-1, keepdim=True).sigmoid()
        mixed = torch.einsum("bhst,bhte->bshe", weights, v.unflatten(0, (samples, HEADS)))
        return super().forward(x + self.out(mixed.flatten(2)))


class HandWritten(Stack):
    def __init__(self):
        super().__init__(HandWrittenLayer, depth=2)
        self.places = nn.Parameter(torch.randn(1, CONTEXT, WIDTH))

    def forward(self, ids):
        x = self.embed.weight[ids] + self.places[:, : ids.shape[1]]
        for layer in self.layers:
            x = layer(x, ids > 50)
        return self.head(x)


class SequenceFirst(Stack):
    """PyTorch's own layers, with a sinusoidal table and a mask that is not the same in each row."""

    def __init__(self):
        super().__init__(lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 40, 0.0), depth=2)
        angles = torch.arange(CONTEXT)[:, None, None] / torch.arange(1, WIDTH + 1)
        self.register_buffer("places", angles.sin())

    def forward(self, ids):
        x = self.embed(ids.T) + self.places[: ids.shape[1]]
        blocks = torch.arange(ids.shape[1]) // 3
        for layer in self.layers:
            x = layer(x, blocks[:, None] != blocks)
        return self.head(x.transpose(0, 1))


class Fractions(Stack):
    """What it adds to a position depends on the length, which a trace cannot show."""

    def forward(self, ids):
        return self.head(self.embed(ids) + (torch.arange(ids.shape[1]) / ids.shape[1])[:, None])


class Mixing(Stack):
    """Each way lets one document see another."""

    def __init__(self, way):
        super().__init__(depth=0)
        self.way, self.conv = way, nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, ids):
        x = self.embed(ids)
        match self.way:
            case "convolution":
                x = self.conv(x.mT).mT
            case "scan":
                x = x.cumsum(1)
            case "shift":
                x = F.pad(x, (0, 0, 1, -1))
            case "pooling":
                x = x - x.mean(1, keepdim=True)
            case "linear attention":
                x = x @ (x.mT @ x)
            case "sigmoid attention":
                x = (x @ x.mT).sigmoid() @ x
            case "shifted weights":
                x = ((x @ x.mT).softmax(-1) + 0.1) @ x
            case "fixed weights":
                x = torch.ones(ids.shape[1], ids.shape[1]).softmax(-1) @ x
            case "attention over features":
                x = F.scaled_dot_product_attention(*[x.mT[:, None]] * 3)[:, 0].mT
            case "other samples":
                x = x + x.flip(0)
        return self.head(x)
