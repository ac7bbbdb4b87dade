"""Models on which a naive comparison would go wrong."""

import torch
from torch import nn

from tests.support.nets import WIDTH, Mlp, Stack


class Shift(Mlp):
    """A bias that a softmax ignores, so that its gradient is only rounding."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.down((self.up(self.norm(x)) + self.shift).float().softmax(-1))


class Shifted(Stack):
    def __init__(self):
        super().__init__(Shift, depth=2)


class Kinked(Stack):
    """Where `a` equals `b`, rounding decides the side of a ReLU's kink."""

    def __init__(self):
        super().__init__(depth=1)
        self.a, self.b = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, ids):
        x = self.layers[0](self.embed(ids))
        return self.head(x + (x * self.a - x * self.b).relu())


class Noisy(Stack):
    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + torch.randn_like(x))
