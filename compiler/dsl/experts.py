"""The `Experts` layer. Its parameters are named as in transformers' Mixtral."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Experts(nn.Module):
    """A router, and the gated feed-forward networks that it chooses among."""

    def __init__(self, gate: nn.Module, experts: "Networks", top_k: int, normalize: bool) -> None:
        super().__init__()
        self.gate, self.experts, self.top_k, self.normalize = gate, experts, top_k, normalize

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        weights, chosen = self.gate(tokens).float().softmax(-1).topk(self.top_k)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return self.experts(tokens, chosen, weights).view(x.shape)


class Networks(nn.Module):
    """It has transformers' experts interface, so a program runs one operator for its forward."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, features: int, width: int, count: int, std: float) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, features))
        self.down_proj = nn.Parameter(torch.empty(count, features, width))
        for matrices in self.parameters():
            nn.init.normal_(matrices, std=std)

    def _apply_gate(self, wide: Tensor) -> Tensor:
        gate, up = wide.chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            tokens, choices = torch.where(chosen == expert)
            rows = F.linear(self._apply_gate(F.linear(x[tokens], up)), down)
            mixed = mixed.index_add(0, tokens, (rows * weights[tokens, choices, None]).to(x.dtype))
        return mixed
