"""Models with one peculiarity each."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.up, self.down = nn.Linear(8, 15), nn.Linear(15, 8)

    def forward(self, x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        x = (x @ x.mT).masked_fill(future, -torch.inf).mul(0.5).softmax(-1) @ x
        hidden = self.up(x)
        if self.fault == "forward":
            hidden = (hidden.square() * -1.0 - 1).log()
        elif self.fault == "backward":
            hidden = hidden + (hidden * 0).sqrt()
        elif self.fault == "always_drops":
            hidden = F.dropout(hidden, 0.5)
        elif self.fault == "noisy" and self.training:
            hidden = hidden + torch.randn_like(hidden)
        return x + self.down(hidden)


class Net(nn.Module):
    """Its third layer has the fault."""

    def __init__(self, fault=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(101, 8), nn.Linear(8, 101)
        self.layers = nn.ModuleList(Layer(fault if n == 2 else None) for n in range(4))
        self.unused = nn.ReLU()

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
