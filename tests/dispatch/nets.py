"""A mixture whose routing a test can confine to the first few experts."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.oracle import VOCAB


class Experts(nn.Module):
    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, experts, hidden, width):
        super().__init__()
        self.gate_up_proj = nn.Parameter(0.1 * torch.randn(experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(0.1 * torch.randn(experts, hidden, width))

    def _apply_gate(self, x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def forward(self, tokens, chosen, weights):
        hidden = self._apply_gate(torch.einsum("ti,tkoi->tko", tokens, self.gate_up_proj[chosen]))
        return torch.einsum("tk,tki,tkoi->to", weights, hidden, self.down_proj[chosen])


class Layer(nn.Module):
    def __init__(self, experts, used, hidden, width, peeks):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.router = nn.Linear(hidden, used, bias=False)
        self.experts = Experts(experts, hidden, width)
        self.peeks = peeks

    def forward(self, x):
        tokens = self.norm(x).flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        x = x + self.experts(tokens, chosen, weights).view_as(x)
        return x + self.experts.down_proj.mean() if self.peeks else x


class Steered(nn.Module):
    """Each token chooses two of the first `used` experts."""

    def __init__(self, experts=4, used=4, hidden=16, width=24, peeks=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, hidden)
        self.layers = nn.Sequential(*(Layer(experts, used, hidden, width, peeks) for _ in range(2)))
        self.head = nn.Linear(hidden, VOCAB)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)))
