"""The kernels that differ on a GPU, against autograd in fp64."""

import pytest
import torch

from shardwright.backends.runtime import attention, gpus, kernels
from shardwright.backends.runtime.seeds import Seeds
from tests.support.attention_cases import CASES

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}
"""In the L2 norm, relative. In 16 bits it is twice the spacing of numbers."""


def device_of(kind):
    torch.manual_seed(0)
    return torch.device("cuda", 0) if kind == "cuda" else torch.device(kind)


def error(found, exact):
    return float((found.double() - exact.detach()).norm() / exact.detach().norm())


def attention_errors(case, kind):
    device = device_of(kind)
    q, k, v, mask, dy = case.tensors(device)
    if kind == "cuda":
        expected = case.kernel_on(*gpus.describe(device))
        assert attention.kernel(q, k, mask, case.causal, case.dropout) == expected

    def forward(q, k, v, stream=0):
        Seeds(device, (1,)).use(stream)
        return attention.forward(q, k, v, mask, **case.options)

    out, stats = forward(q, k, v)
    assert torch.equal(forward(q, k, v)[0], out), "recompute would not replay the forward"
    kept = 1.0
    if case.dropout:
        assert not torch.equal(forward(q, k, v, stream=1)[0], out)
        # With a unit matrix for the values, the output shows which weights were dropped.
        unit = torch.eye(case.keys, case.keys + -case.keys % case.features, device=device).to(v)
        pieces = (piece.expand(v.shape).contiguous() for piece in unit.split(case.features, 1))
        shown = torch.cat([forward(0 * q, 0 * k, piece)[0] for piece in pieces], -1)
        kept = shown[..., : case.keys] != 0
        dropped = 1 - kept[:, :, -20:, :100].float().mean().item()
        assert dropped == pytest.approx(case.dropout, abs=0.02)
    elif mask is None and attention.kernel(q, k, None, case.causal, 0.0) != "plain":
        rebuilt = attention.stats_of(attention.log_sums_in(stats, out), q, k, case.causal)
        assert torch.equal(*(each[0][:, :, : q.shape[2]] for each in (rebuilt, stats)))
    Seeds(device, (2,)).use(0)  # The backward must not depend on the generator.
    grads = attention.backward(dy, q, k, v, mask, out, stats, **case.options)

    leaves = [x.double().contiguous().requires_grad_() for x in (q, k, v)]
    keys, values = (x.repeat_interleave(4 // case.key_heads, 1) for x in leaves[1:])
    scores = leaves[0] @ keys.mT * case.options["scale"] + (0 if mask is None else mask)
    if case.causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    exact = (scores.softmax(-1) * kept / (1 - case.dropout)) @ values
    exacts = exact, *torch.autograd.grad(exact, leaves, dy.double())
    return list(map(error, (out, *grads), exacts))


@pytest.mark.parametrize("name", CASES)
def test_attention_and_its_backward(rig, name):
    case = CASES[name]
    rig.need("bf16" * (case.dtype == torch.bfloat16))
    [errors] = rig.call(attention_errors, case)
    assert all(each < TOLERANCES[case.dtype] for each in errors), errors


def sum_errors(dtype, kind):
    """The sums lie inside a flat buffer, and start so large that 16 bits would lose the terms."""
    device = device_of(kind)
    a, b = (torch.randn(2, 100, size, device=device).to(dtype) for size in (72, 101))
    flat = torch.full((3 + 72 * 101,), 1000.0, device=device)
    kernels.add_outer(flat[3:].view(72, 101), a, b)
    assert flat[:3].tolist() == [1000] * 3
    product = a.double().flatten(0, 1).T @ b.double().flatten(0, 1)

    ids = torch.randint(7, (2, 100), device=device)
    first, second = (kernels.lookup_backward(b, ids, rows=7) for _ in range(2))
    assert torch.equal(first, second), "an embedding's gradient is not repeatable"
    rows = first.new_zeros(7, 101).double().index_add_(0, ids.flatten(), b.double().flatten(0, 1))
    return error(flat[3:].view(72, 101) - 1000, product), error(first, rows)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_terms_are_summed_in_fp32(rig, precision):
    rig.need(precision)
    [errors] = rig.call(sum_errors, torch.bfloat16 if precision == "bf16" else torch.float16)
    assert all(each < TOLERANCES[torch.float32] for each in errors), errors


def matmul_errors(kind):
    device, errors = device_of(kind), []
    x = torch.randn(512, 512, device=device)
    for tf32 in (True, False):
        gpus.prepare(device, {"backend": {"tf32": tf32}, "train": {"precision": "fp32"}})
        errors.append(error(x @ x, x.double() @ x.double()))
    return errors


def test_tf32_is_used_only_when_asked_for(rig):
    [(asked, not_asked)] = rig.call(matmul_errors)
    assert not_asked < TOLERANCES[torch.float32] and asked < TOLERANCES[torch.float16]
    assert (asked > TOLERANCES[torch.float32]) == (rig.kind == "cuda" and rig.has_bf16)
