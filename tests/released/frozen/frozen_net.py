from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8).requires_grad_(False)
        self.mix = nn.Linear(8, 8)
        self.mix.bias.requires_grad_(False)
        self.head = nn.Linear(8, 16)

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)).tanh())
