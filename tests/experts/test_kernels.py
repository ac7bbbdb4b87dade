from types import SimpleNamespace

import torch

from shardwright.backends.runtime import experts


def test_the_first_product_overwrites_a_stale_gradient_even_for_an_expert_without_rows():
    a, b, counts = torch.randn(5, 4), torch.randn(5, 2), torch.tensor([2, 0, 3])
    grad = torch.full((3, 4, 2), torch.nan)
    for is_first in (True, False):
        dw = SimpleNamespace(claim=lambda key, is_first=is_first: (grad, is_first))
        experts.add_outer(dw, "up", a, b, counts)
    once = torch.stack([a[:2].T @ b[:2], torch.zeros(4, 2), a[2:].T @ b[2:]])
    torch.testing.assert_close(grad, 2 * once)
    torch.testing.assert_close(experts.grouped_outer(a, b, counts), once)


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    x, matrices, weights = torch.randn(7, 4), torch.randn(5, 3, 4), torch.rand(7, 2)
    places, counts = experts.sort_by_expert(torch.tensor([[3, 1]] * 7), 5)
    assert counts.tolist() == [0, 7, 0, 7, 0]
    rows = experts.grouped_linear(experts.spread_rows(x, places), matrices, counts)
    expected = torch.einsum("tk,koi,ti->to", weights, matrices[[3, 1]], x)
    torch.testing.assert_close(experts.combine_rows(rows, places, weights), expected)
