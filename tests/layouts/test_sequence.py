"""Sequence parallelism, and the collectives of a block with and without it."""

from collections import Counter

import pytest
import torch

from shardwright.compiler import compile_program
from shardwright.ir.operators import COLLECTIVES
from tests.support import probes
from tests.support.oracle import expand, read_outcome
from tests.support.ranks import run_program

SEQUENCE = "tp=2 sequence=true"


def layer_of(compiled):
    graph = compiled.lowered.program.graph
    return graph.block_of(next(call for call in graph.calls if call.layer))


def collectives(region):
    return Counter(op.kind for op in region.ops if op.kind in COLLECTIVES)


@pytest.fixture(params=["spec", "gpt2", "llama", "bloom"])
def compile_gpt(request, family, out):
    if request.param != "spec":
        return lambda layout: family(request.param).compile(out, layout)
    model = {"spec": "gpt", "args": {"layers": 2, "hidden": 32, "heads": 4, "dropout": 0.1}}
    config = {"model": model, "train": {"seq_len": 12, "micro_batch": 2}, "out": str(out)}
    return lambda layout: compile_program(config, expand([layout]))


def test_a_block_has_megatrons_two_all_reduces_each_way(compile_gpt):
    phases = layer_of(compile_gpt("tp=2")).phases
    assert collectives(phases["forward"]) == collectives(phases["backward"]) == {"all_reduce": 2}


def test_or_four_reduce_scatters_and_six_all_gathers(compile_gpt):
    layer = layer_of(compile_gpt(SEQUENCE))
    assert collectives(layer.forward) == {"all_gather": 2, "reduce_scatter": 2}
    assert collectives(layer.phases["backward"]) == {"all_gather": 4, "reduce_scatter": 2}
    # Nothing that is kept for the backward, or handed on, is as large as the whole residual.
    kept = (*layer.saved("forward"), *layer.forward.outputs)
    assert all(value.shape != (2, 12, 32) for value in kept)


@pytest.mark.parametrize(
    "name, layout",
    [
        ("llama", "dp=2 pp=2 zero=0"),
        ("gpt2", "dp=2 pp=2 zero=1 recompute=full"),
        ("bloom", "dp=2 zero=2 train.seq_len=11"),
        ("gemma2", "dp=2 pp=2 zero=3 recompute=full"),
        ("qwen3", "train.seq_len=7"),
    ],
)
def test_matches_the_plain_model(family, out, name, layout):
    family(name).check(out, SEQUENCE, layout)


@pytest.mark.parametrize("name", ["LongSkips", "Looped", "Einsum", "Convolutional", "BuiltIn"])
def test_own_modules_match_with_a_padded_sequence(net, out, name):
    net(name).check(out, SEQUENCE, "pp=2 train.seq_len=9")


def test_no_size_needs_to_divide(family, out):
    """Nine heads in three groups, an odd width, a prime vocabulary and an odd sequence."""
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 47}
    case = family("llama", hidden_size=36, num_hidden_layers=3, **sizes)
    compiled = case.check(out, SEQUENCE, "dp=2 pp=2 zero=3 train.seq_len=11 train.grad_clip=0.5")
    assert "none" not in compiled.lowered.strategy.splits.values()


def test_a_group_of_query_heads_is_padded_where_key_heads_are_too_few(family, out):
    case = family("llama", hidden_size=24, num_attention_heads=6)
    parameters = case.check(out, "tp=4").lowered.program.graph.parameters
    # Each rank has one head of four features from each of the two groups, or padding.
    assert parameters["model.layers.0.self_attn.q_proj.weight"].type.shape == (8, 24)


def test_more_ranks_than_positions_or_key_heads(family, out):
    family("llama").check(out, "tp=4 sequence=true train.seq_len=3")


def test_no_rank_holds_whole_logits(family, out):
    family("gemma2").compile(out, SEQUENCE, "train.steps=1")
    for shapes in run_program(out, around=probes.shapes_made):
        assert (2, 12, 51) in shapes
        assert not any(shape[-1:] in ((101,), (102,)) for shape in shapes)


DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.5)


def test_dropout_differs_between_slices_and_replays(family, tmp_path):
    masks, outcomes = {}, {}
    for mode in ("none", "full"):
        family("gpt2", **DROPOUT).compile(tmp_path / mode, SEQUENCE, f"recompute={mode}")
        masks[mode] = run_program(tmp_path / mode, around=probes.dropout_masks)
        outcomes[mode] = read_outcome(tmp_path / mode)
    assert not any(torch.equal(a, b) for a, b in zip(*masks["none"], strict=True))
    kept, recomputed = outcomes.values()
    assert all(torch.equal(kept.weights[name], recomputed.weights[name]) for name in kept.weights)
