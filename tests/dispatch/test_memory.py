"""What ep saves, and the plan's bound on uneven routing."""

import pytest

from shardwright.compiler import compile_program
from tests.memory.test_plan import peak_in_a_step
from tests.support.oracle import overrides
from tests.support.ranks import run_program


def peaks(out, layout, seq_len, **arguments):
    """The manifest, and each rank's measured peak."""
    model = {"module": {"_target_": "tests.dispatch.nets.Steered", **arguments}}
    conf = {"model": model, "train": {"steps": 2, "seq_len": seq_len}, "out": str(out)}
    manifest = compile_program(conf, overrides(out, layout)).manifest
    return manifest, [peak for _, peak in run_program(out, around=peak_in_a_step, strict=False)]


def test_a_ranks_memory_halves_at_ep_2_where_experts_fill_it(tmp_path):
    sizes = {"experts": 8, "used": 8, "hidden": 64, "width": 128}
    whole, halved = (peaks(tmp_path / str(ep), f"dp=2 ep={ep}", 8, **sizes)[1] for ep in (1, 2))
    print(f"peak bytes: {whole} at ep=1, {halved} at ep=2")
    assert min(whole) >= 1.8 * max(halved)


def test_the_plan_is_the_peak_of_a_rank_that_gets_every_token(out):
    manifest, (busy, idle) = peaks(out, "dp=2 ep=2", 512, used=2, width=96)
    planned = manifest["stages"][0]["resident_bytes"]
    assert manifest["expert_load"] == 2
    assert planned == pytest.approx(busy, rel=0.05)
    assert idle < planned / 2


def test_a_lower_load_plans_for_less_and_none_exceeds_the_worst(steered, out):
    def planned(load):
        layout = f"dp=4 ep=4 memory.expert_load={load}"
        manifest = steered(experts=8, used=8).compile(out, layout).manifest
        return manifest["expert_load"], manifest["stages"][0]["memory"]["activations"]

    (one, even), (two, doubled), (four, worst) = map(planned, [1, 2, 100])
    assert (one, two, four) == (1, 2, 4)
    assert worst - doubled == pytest.approx(2 * (doubled - even), rel=0.2)
    assert doubled > even
