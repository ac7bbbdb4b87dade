"""Cross-entropy summed over tokens, on whole logits or on one rank's part of the vocabulary.

A target of -100 does not count. Each backward overwrites the log-probabilities that it is given.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import local_rows

IGNORED = -100


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    return F.nll_loss(log_probs.flatten(0, 1), targets.flatten(), reduction="sum"), log_probs


def cross_entropy_backward(d_loss: float | Tensor, log_probs: Tensor, targets: Tensor) -> Tensor:
    weight = (targets != IGNORED) * d_loss
    return _logit_gradient(log_probs, weight, targets.clamp(min=0), -weight)


def shard_cross_entropy(logits: Tensor, targets: Tensor, part: int) -> tuple[Tensor, Tensor]:
    """Each token's log-sum-exp over this part, and its target's logit if that lies here."""
    logits = logits.float()
    local, outside = local_rows(targets, logits.shape[-1], part)
    picked = logits.gather(-1, local.unsqueeze(-1)).squeeze(-1).masked_fill_(outside, 0)
    log_sum = logits.logsumexp(-1)
    return torch.stack([log_sum, picked]).unsqueeze(0), logits - log_sum.unsqueeze(-1)


def shard_cross_entropy_backward(
    d_stats: Tensor, log_probs: Tensor, targets: Tensor, part: int
) -> Tensor:
    d_log_sum, d_picked = d_stats[0]
    local, outside = local_rows(targets, log_probs.shape[-1], part)
    return _logit_gradient(log_probs, d_log_sum, local, d_picked.masked_fill(outside, 0))


def merge_cross_entropy(stats: Tensor, targets: Tensor) -> Tensor:
    """The loss, from every part's result of `shard_cross_entropy`."""
    log_sums, picked = stats.unbind(1)
    return (log_sums.logsumexp(0) - picked.sum(0)).masked_fill_(targets == IGNORED, 0).sum()


def merge_cross_entropy_backward(d_loss: float | Tensor, stats: Tensor, targets: Tensor) -> Tensor:
    weight = (targets != IGNORED) * d_loss
    d_log_sums = stats[:, 0].softmax(0) * weight
    return torch.stack([d_log_sums, -weight.expand_as(d_log_sums)], 1)


def _logit_gradient(
    log_probs: Tensor, d_log_sum: Tensor, index: Tensor, d_picked: Tensor
) -> Tensor:
    gradient = log_probs.exp_().mul_(d_log_sum.unsqueeze(-1))
    return gradient.scatter_add_(-1, index.unsqueeze(-1), d_picked.unsqueeze(-1))
