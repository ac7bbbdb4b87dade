"""What the context pass refuses, and what the other tools make of its programs."""

import pytest

from shardwright.compiler import UserError, compile_program, plan_layouts
from shardwright.compiler.inspect.collectives import list_collectives
from shardwright.ir.text import format_ir, parse_ir
from tests.support.oracle import expand

SIZES = {"layers": 2, "hidden": 32, "heads": 2, "ffn": 64}
LLAMA = {"model": {"spec": "llama", "args": SIZES}, "train": {"seq_len": 64}}


@pytest.fixture
def llama(out):
    return lambda *settings: compile_program(LLAMA, [*expand(settings), f"out={out}"])


@pytest.mark.parametrize(
    ("way", "line"),
    [("convolution", "self.conv("), ("scan", "cumsum"), ("linear attention", "x @ (x.mT @ x)")],
)
def test_any_other_mixing_is_refused_at_its_line(way, line, out):
    model = {"module": {"_target_": "tests.loss.nets.Mixing", "way": way}}
    with pytest.raises(UserError, match="cannot be split over cp") as refusal:
        compile_program({"model": model}, ["parallel.cp=2", "train.seq_len=12", f"out={out}"])
    assert line in refusal.value.locations[0].text


@pytest.mark.parametrize(
    ("length", "cause", "better"), [(13, "among", 16), (4, "too short for", 8)]
)
def test_a_length_that_does_not_divide_is_refused(llama, length, cause, better):
    with pytest.raises(UserError, match=f"(?s){cause} cp=4 ranks.*such as {better}"):
        llama(f"cp=4 train.seq_len={length}")


def test_the_strategy_and_the_text_form_record_it(llama, out):
    compiled = llama("cp=4 zero=3")
    assert "mesh pp=1, dp=1, cp=4, tp=1" in (out / "strategy.sw").read_text()
    text = format_ir(compiled.lowered.program)
    assert format_ir(parse_ir(text)) == text


def test_a_ring_sends_each_key_and_each_gradient_once_to_every_other_rank(llama):
    rows = list_collectives(llama("cp=4 precision=bf16").lowered.program)
    sent = {"forward": 0, "backward": 0}
    for row in (row for row in rows if row.kind == "shift"):
        sent[row.phase] += row.nbytes * row.count
    elements = SIZES["layers"] * 3 * 2 * 16 * SIZES["hidden"]
    assert sent == {"forward": 2 * elements, "backward": (2 + 4) * elements}


def test_the_planner_splits_a_sequence_that_no_device_holds(llama):
    long = "train.seq_len=1024 train.global_batch=2 recompute=none loss_chunk=0 tp=1 pp=1"
    budget = int(0.7 * llama(long).manifest["stages"][0]["peak_bytes"])
    settings = expand([long, f"cluster.devices=2 cluster.device=cpu budget={budget}"])
    (row,) = plan_layouts(LLAMA, settings).rows
    assert "parallel.cp=2" in row.overrides
