"""What Muon costs, as the compiler says it."""

import pytest

from shardwright.compiler import compile_program
from shardwright.compiler.config import load_configs
from shardwright.compiler.inspect.collectives import list_collectives
from shardwright.compiler.prediction import predict_step
from shardwright.ir.program import Update
from tests.memory.test_plan import peak_in_a_step
from tests.support.oracle import overrides
from tests.support.ranks import run_program


def compiled(out, layout, hidden):
    sizes = {"layers": 2, "hidden": hidden, "heads": 4, "kv_heads": 2, "ffn": 2 * hidden}
    conf = {
        "model": {"spec": "llama", "args": sizes},
        "train": {"steps": 1, "seq_len": 4},
        "optimizer": {"name": "muon"},
        "out": str(out),
    }
    return compile_program(conf, overrides(out, layout))


def test_the_plan_holds_where_the_update_is_the_peak(out):
    [plan] = compiled(out, "dp=2 tp=2 zero=1", hidden=128).lowered.memory
    assert plan.peak_at == Update()
    measured = [peak for _, peak in run_program(out, around=peak_in_a_step, strict=False)]
    assert plan.resident == pytest.approx(max(measured), rel=0.05)


def test_more_ranks_shorten_the_update_and_list_its_collectives(out):
    cluster, seconds = load_configs("llama3-8b", [])[0].config.cluster, []
    for layout in ("dp=1", "dp=2 tp=2 zero=1"):
        lowered = compiled(out, layout, hidden=4096).lowered
        [stage] = predict_step(lowered.program, lowered.strategy, cluster).stages
        seconds.append(stage.timeline[-1].end - stage.timeline[-1].start)
    assert 2.5 < seconds[0] / seconds[1] < 4
    rows = list_collectives(lowered.program)
    assert {(row.kind, row.axis) for row in rows if "Muon" in row.why} == {
        ("all_to_all", "dp"),
        ("all_to_all", "tp"),
    }
