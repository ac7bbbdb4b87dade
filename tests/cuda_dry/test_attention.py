"""Each attention kernel gets arguments that it takes, and the plan knows which one runs."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from shardwright.ir.footprint import attention as planned
from tests.cuda_dry.dry import CUDA, fake_gpu, in_a_rank
from tests.support.attention_cases import CASES
from tests.support.ranks import RankFailure


def both_ways(generation, rules):
    attention = import_module("runtime.attention")
    with fake_gpu(generation), rules:
        for name, case in CASES.items():
            rules.operators.clear()
            q, k, v, mask, dy = case.tensors(CUDA)
            out, stats = attention.forward(q, k, v, mask, **case.options)
            grads = attention.backward(dy, q, k, v, mask, out, stats, **case.options)
            assert [x.shape for x in (out, *grads)] == [x.shape for x in (q, q, k, v)], name

            kernel = case.kernel_on(generation)
            fused = {f"aten._scaled_dot_product_{kernel}_attention{e}" for e in ("", "_backward")}
            ran = {operator for operator in rules.operators if "attention" in operator}
            assert ran == (set() if kernel == "plain" else fused), name
            op = SimpleNamespace(kind="attention", args=(q, k, v, mask), kwargs=case.options)
            assert planned.kernel(op, "cuda") == case.kernel_on(8), name

            if kernel != "plain" and mask is None and not case.dropout:  # as a ring rebuilds them
                again = attention.stats_of(attention.log_sums_in(stats, out), q, k, case.causal)
                forms = [[(x.shape, x.dtype) for x in each] for each in (again, stats)]
                assert forms[0] == forms[1], name


@pytest.mark.parametrize("generation", [7, 8, 9, 10, 12])
def test_each_generation_takes_its_kernels(generation, program):
    assert torch.backends.cudnn.version() > 91500
    in_a_rank(program, lambda rules: both_ways(generation, rules))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("if causal and queries != keys:", "if False:"),
        ("q.dtype == torch.float32 or", ""),
        ("features == 256 and not dropout", "features == 256"),
        ("start % 8 == 0", "True"),
        ("_laid_out_as(dy, out), *", "dy, *"),
        ("-keys % 16", "0"),
    ],
)
def test_a_sabotaged_rule_fails(old, new, program):
    path = program / "runtime/attention.py"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RankFailure, match=r"AssertionError: (kernel limit|fewer queries)"):
        in_a_rank(program, lambda rules: both_ways(9, rules))
