"""The gradient of the experts' balance loss. No program computes the loss itself.

A token's term is `experts * sum(shares * probabilities)`: over the experts, the share of its
sample's choices that each got, times the router's probability for it. The shares are constants.
"""

import torch
from torch import Tensor

from .losses import IGNORED


def count_choices(chosen: Tensor, targets: Tensor, experts: int) -> Tensor:
    """[samples, experts]: how often the tokens whose targets count chose each expert."""
    counted = (targets != IGNORED).repeat_interleave(chosen.shape[1], 1).float()
    counts = counted.new_zeros(len(targets), experts)
    return counts.scatter_add_(1, chosen.reshape(counted.shape), counted)  # exact in any order


def balance_gradient(
    logits: Tensor,
    counts: Tensor,
    targets: Tensor,
    loss_scale: float | Tensor,
    weight: float,
    sigmoid: bool = False,
) -> Tensor:
    """Of `weight` times the counted tokens' terms, for the router's logits of [tokens, experts].

    The probabilities are their softmax, or else their sigmoids divided by their sum.
    """
    wide = logits.float().unflatten(0, targets.shape)
    shares = (counts / counts.sum(1, keepdim=True).clamp(min=1)).unsqueeze(1)
    probabilities = (torch.nn.functional.logsigmoid(wide) if sigmoid else wide).softmax(-1)
    gradient = probabilities * (shares - (shares * probabilities).sum(-1, keepdim=True))
    if sigmoid:
        gradient *= (-wide).sigmoid()
    gradient *= (targets != IGNORED).unsqueeze(-1) * (weight * counts.shape[1] * loss_scale)
    return gradient.flatten(0, 1).to(logits.dtype)
