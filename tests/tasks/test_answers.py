"""Every layout trains BERT and T5 as plain PyTorch does."""

import pytest

from shardwright.ir.operators import COLLECTIVES
from tests.support.division import layer_division
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import run_program
from tests.support.thorough import thorough


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("bert", ""),
        ("t5", ""),
        ("bert", "dp=2 tp=2 pp=2 zero=3 recompute=full loss_chunk=8"),
        ("t5", "dp=2 tp=2 pp=2 zero=2 sequence=true recompute=selective"),
        thorough("bert", "dp=2 tp=2 pp=2 zero=1 sequence=true"),
        thorough("t5", "tp=2 pp=2"),
        thorough("bert", "cp=2"),
        thorough("t5", "cp=2"),
        thorough("bert.sw", "cp=2 tp=2 pp=2"),
        thorough("t5.sw", "cp=2 tp=2 pp=2"),
        thorough("bart", "cp=2"),
        thorough("roberta", "cp=2"),
        thorough("bert", "tp=3 sequence=true z_loss=0.01"),
        thorough("t5", "tp=3 pp=2 schedule=zbv"),
        thorough("t5", "pp=2 schedule=interleaved activations=cpu optimizer=cpu loss_chunk=4"),
        thorough("t5", "dp=2 pp=3 zero=3 schedule=zero_bubble recompute=full"),
        thorough("roberta", "tp=2 pp=2 attention=math"),
        thorough("mt5", "tp=2 pp=2 schedule=gpipe"),
        thorough("bart", "tp=2 pp=2 sequence=true"),
        thorough("bert.sw", "tp=2 pp=2"),
        thorough("t5.sw", "tp=2 pp=2"),
    ],
)
def test_matches_the_plain_model_with_every_matmul_split(case, out, name, layout):
    compiled = case(name).check(out, layout)
    assert "tp" not in layout or not layer_division(compiled).whole


@pytest.mark.parametrize(
    ("name", "sequence", "collectives"),
    [("t5", False, {2, 3}), ("t5", True, {4, 7}), thorough("bert", True, {4})],
)
def test_masks_and_the_position_bias_cost_no_collective(case, out, name, sequence, collectives):
    """One sum for each attention and MLP. Split by position, each has a gather too, as has the
    encoder's output."""
    graph = case(name).compile(out, f"tp=2 sequence={sequence}").lowered.history["tensor"]
    layers = [graph.block_of(call).forward for call in graph.calls if call.layer]
    assert {sum(op.kind in COLLECTIVES for op in layer.ops) for layer in layers} == collectives
    assert all(value.dtype.is_floating_point for layer in layers for value in layer.inputs)


@pytest.mark.parametrize("name", [thorough("t5"), thorough("bert")])
def test_a_run_resumes_in_another_layout(case, tmp_path, out, name):
    first = case(name).compile(tmp_path / "first", "dp=2 zero=1")
    run_program(first.out, "--stop-after", 1, "--run-dir", out / "run")
    second = case(name).compile(tmp_path / "second", "pp=2 micro_batch=4")
    run_program(second.out, "--run-dir", out / "run")
    assert_same(read_outcome(out), case(name).reference(second.config), case(name).module)
