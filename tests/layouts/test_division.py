"""The work is really divided: counted in the running ranks, not taken from the compiler."""

import functools

import pytest

from tests.support import probes
from tests.support.ranks import run_program
from tests.support.thorough import thorough


@pytest.fixture(scope="module")
def measure(family, tmp_path_factory):
    @functools.cache
    def run(name, layout):
        out = tmp_path_factory.mktemp("division") / "out"
        family(name, hidden_size=64).compile(out, layout, "train.steps=1")
        return run_program(out, around=probes.work_done)

    return run


@pytest.mark.parametrize("name", ["llama", "gpt2", thorough("bloom")])
@pytest.mark.parametrize(
    "layout, share",
    # Norms, biases and position tables stay whole under tp, and stages differ by their ends.
    [("tp=2", 0.53), ("pp=2", 0.55), ("dp=2 zero=3", 0.51), ("dp=2 tp=2 pp=2 zero=3", 0.145)],
)
def test_each_rank_holds_and_computes_its_share(measure, name, layout, share):
    ((all_bytes, all_flops),) = measure(name, "dp=1")
    ranks = measure(name, layout)
    assert max(held for held, _ in ranks) <= share * all_bytes
    assert max(flops for _, flops in ranks) <= share * all_flops
    assert all_flops <= sum(flops for _, flops in ranks) <= 1.01 * all_flops


def test_recompute_repeats_the_layers_forward_alone(measure):
    ((_, plain),), ((_, recomputed),) = measure("llama", "dp=1"), measure("llama", "recompute=full")
    assert 1.2 * plain < recomputed < 4 / 3 * plain
