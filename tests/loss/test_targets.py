"""Masked targets, of which micro-batches and ranks have unequal numbers, and the z-loss."""

import math

import pytest
import torch

from shardwright.backends.runtime import losses


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 zero=2 loss_chunk=5 z_loss=0.1",
        "dp=2 pp=2 zero=1 micro_batch=1 schedule=zero_bubble",
        "tp=2 z_loss=0.1",  # 101 tokens, so the second rank's part is padded
    ],
)
def test_the_gradient_is_that_of_the_whole_batch(packed, out, layout):
    case = packed("HandWritten")
    counts = case.counted[: case.global_batch].reshape(4, -1).sum(1).tolist()
    assert counts[0] == 0 and len(set(counts)) > 2
    case.check(out, layout)


def test_the_z_loss_of_16_bit_logits_with_a_forbidden_token():
    logits = (5 * torch.randn(1, 3, 7)).index_fill(2, torch.tensor(0), -math.inf).bfloat16()
    targets = torch.tensor([[3, losses.IGNORED, 6]])
    _, log_probs = losses.cross_entropy(logits, targets)
    log_sums = losses.log_sums(logits, log_probs)
    gradient = losses.cross_entropy_backward(0.5, log_probs, targets, log_sums, z_loss=0.1)

    wide = logits[0].float().requires_grad_()
    loss = torch.nn.functional.cross_entropy(wide, targets[0])
    (loss + 0.1 * wide[[0, 2]].logsumexp(-1).square().mean()).backward()
    torch.testing.assert_close(gradient[0], wide.grad)
