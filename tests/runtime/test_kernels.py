"""Each hand-written forward and backward against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardwright.backends.runtime import attention, kernels, losses


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_rms_normalize():
    x, dy = leaves((2, 3, 8), (2, 3, 8))
    expected = F.rms_norm(x, (8,), eps=1e-3)
    y, rstd = kernels.rms_normalize(x.detach(), 1e-3)
    assert_close(y, expected)
    assert_close(
        kernels.rms_normalize_backward(dy.detach(), y, rstd), *torch.autograd.grad(expected, x, dy)
    )


@pytest.mark.parametrize("dims", [1, 2])
def test_layer_norm(dims):
    shape = (3, 8)[-dims:]
    x, weight, bias, dy = leaves((2, 3, 8), shape, shape, (2, 3, 8))
    y, mean, rstd = torch.native_layer_norm(x, shape, weight, bias, 1e-5)
    found = kernels.layer_norm_backward(dy, x, mean, rstd, weight, bias, dims)
    assert_close(found, torch.autograd.grad(y, (x, weight, bias), dy))


def test_rotary_with_tables_whose_halves_differ():
    (x,), (dy, cos, sin) = leaves((2, 3, 8)), (torch.randn(2, 3, 8), *torch.randn(2, 3, 8))
    expected = x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin
    assert_close(kernels.rotary(x.detach(), cos, sin), expected)
    assert_close(kernels.rotary_backward(dy, cos, sin), *torch.autograd.grad(expected, x, dy))


def test_an_embedding_in_parts():
    table, dy = leaves((6, 4), (2, 5, 4))
    ids = torch.tensor([[0, 5, 5, 3, 4], [2, 4, 1, 0, 3]])
    expected = F.embedding(ids, table, padding_idx=4)
    parts = list(enumerate(table.detach().chunk(2)))
    assert_close(sum(kernels.lookup_part(rows, ids, part) for part, rows in parts), expected)
    found = [kernels.lookup_backward(dy.detach(), ids, 3, 4, part) for part, _ in parts]
    assert_close(torch.cat(found), *torch.autograd.grad(expected, table, dy))


def test_cross_entropy_whole_and_in_parts_with_masked_targets():
    (logits,), targets = leaves((2, 3, 6)), torch.tensor([[0, -100, 5], [-100, 3, 2]])
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    (gradient,) = torch.autograd.grad(0.25 * expected, logits)
    loss, log_probs = losses.cross_entropy(logits.detach(), targets)
    assert_close(loss, expected)
    assert_close(losses.cross_entropy_backward(0.25, log_probs, targets), gradient)

    parts = [
        losses.shard_cross_entropy(x, targets, n)
        for n, x in enumerate(logits.detach().chunk(3, -1))
    ]
    stats = torch.cat([part_stats for part_stats, _ in parts])
    assert_close(losses.merge_cross_entropy(stats, targets), expected)
    d_stats = losses.merge_cross_entropy_backward(0.25, stats, targets).chunk(3)
    found = [
        losses.shard_cross_entropy_backward(d_stats[n], parts[n][1], targets, n) for n in range(3)
    ]
    assert_close(torch.cat(found, -1), gradient)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("masking", ["causal", "additive", "hidden row"])
def test_attention(dropout, masking):
    q, k, v, dy = leaves((2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8), (2, 4, 5, 8))
    mask = None if masking == "causal" else torch.randn(2, 1, 5, 5)
    if masking == "hidden row":
        mask[:, :, 2] = -torch.inf
    options = {"scale": 0.4, "causal": mask is None, "dropout": dropout}
    with torch.no_grad():
        out, stats = attention.forward(q, k, v, mask, **options)
        found = attention.backward(dy, q, k, v, mask, out, stats, **options)

    expected, weights = torch.ops.aten._scaled_dot_product_attention_math(
        q, k, v, mask, 0.0, mask is None, scale=0.4, enable_gqa=True
    )
    if dropout:
        expected = (weights * stats[1] / (1 - dropout)) @ v.repeat_interleave(2, 1)
    assert_close(out, expected)
    assert_close(tuple(found), torch.autograd.grad(expected, (q, k, v), dy))


HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(kernels, "TILE_ROWS", 700)
    monkeypatch.setattr(kernels, "TILE_COLUMNS", 3)


@HALVES
def test_sums_over_tokens_neither_stall_nor_overflow(dtype, small_tiles):
    """4096 terms near 100: a bf16 sum stops growing, and an fp16 one ends at 65504."""
    x, dy = torch.randn(2, 2048, 8).to(dtype), (100 + torch.randn(2, 2048, 8)).to(dtype)
    ids, (weight, bias) = torch.randint(3, (2, 2048)), torch.randn(2, 8)

    def gradients(x, dy):
        outer, rows = torch.ones(8, 5), torch.ones(3, 8)
        kernels.add_outer(outer, dy, x[..., :5].abs())
        kernels.add_rows(rows, dy, ids)
        _, mean, rstd = kernels.layer_norm(x, (8,), weight, bias, 1e-5)
        return (
            outer,
            rows,
            mean,
            rstd,
            kernels.layer_norm_backward(dy, x, mean, rstd, weight, bias)[2],
        )

    assert_close(gradients(x, dy), gradients(x.float(), dy.float()), rtol=1e-5, atol=1e-5)


@HALVES
@pytest.mark.parametrize("shape", [(), (5000,), (1, 3, 2500), (900, 4)])
def test_a_gradient_is_widened_a_tile_at_a_time(dtype, shape, small_tiles):
    x, grad = torch.randn(shape).to(dtype), torch.randn(shape)
    expected = grad + x
    kernels.add_widened(grad, x)
    assert torch.equal(grad, expected)


@HALVES
def test_norms_in_16_bits_round_only_their_results(dtype, small_tiles):
    x, dy = (300 * torch.randn(2, 2, 400, 8)).to(dtype)  # The squares overflow fp16.
    wide = x.float().requires_grad_()

    y, rstd = kernels.rms_normalize(x, 1e-5)
    assert_close(y, F.rms_norm(wide, (8,), eps=1e-5).to(dtype))
    expected = kernels.rms_normalize_backward(dy.float(), y.float(), rstd)
    assert_close(kernels.rms_normalize_backward(dy, y, rstd), expected.to(dtype))

    y, mean, rstd = kernels.layer_norm(x, (8,), None, None, 1e-5)
    expected = F.layer_norm(wide, (8,))
    assert mean.dtype == rstd.dtype == torch.float32
    assert_close(y, expected.to(dtype))
    (dx,) = torch.autograd.grad(expected, wide, dy.float())
    assert_close(kernels.layer_norm_backward(dy, x, mean, rstd)[0], dx.to(dtype))


@HALVES
def test_the_loss_of_16_bit_logits_takes_its_scale_as_a_tensor(dtype):
    logits, targets = torch.randn(2, 3, 6).to(dtype), torch.tensor([[0, -100, 5], [-100, 3, 2]])
    wide = logits.float().requires_grad_()
    expected = F.cross_entropy(wide.flatten(0, 1), targets.flatten(), reduction="sum")
    loss, log_probs = losses.cross_entropy(logits, targets)
    assert_close(loss, expected)
    found = losses.cross_entropy_backward(torch.tensor(1e5), log_probs, targets)
    assert_close(found, *torch.autograd.grad(1e5 * expected, wide))
