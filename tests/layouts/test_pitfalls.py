"""Faults that other training stacks have had, each with its right result."""

import math

import pytest
import torch
from safetensors.torch import load_file

from shardwright.compiler import compile_program
from shardwright.compiler.export import export
from tests.support import probes
from tests.support.oracle import expand, hugging_face_case, read_outcome
from tests.support.ranks import run_program


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("global_batch", [2, 6])
def test_no_factor_of_a_group_size_or_of_accumulation(family, out, zero, global_batch):
    family("llama").check(out, f"dp=2 zero={zero} micro_batch=1 train.global_batch={global_batch}")


@pytest.mark.parametrize("zero", [0, 3])
def test_clipping_counts_tied_and_replicated_weights_once(family, out, zero):
    family("gpt2").check(out, f"dp=2 tp=2 pp=2 zero={zero} train.grad_clip=0.05")
    assert min(read_outcome(out).grad_norms) > 0.1


@pytest.mark.parametrize("zero", [0, 2])
def test_tied_copies_stay_bitwise_equal(family, out, zero):
    family("gpt2").compile(out, f"dp=2 pp=2 zero={zero} optimizer.name=adamw optimizer.lr=0.01")
    ranks = [
        held["transformer.wte.weight"] for held in run_program(out, around=probes.owned_weights)
    ]
    assert torch.equal(ranks[0], ranks[2]) and torch.equal(ranks[1], ranks[3])


def test_frozen_and_unused_weights_do_not_decay(net, out):
    case = net("PartlyFrozen")
    case.check(out, "dp=2 zero=3 recompute=full optimizer.weight_decay=0.1 optimizer.momentum=0.9")
    trained = read_outcome(out).weights
    for name in ("embed.weight", "layers.1.norm.weight", "layers.2.up.weight", "unused.up.weight"):
        assert torch.equal(trained[name], case.module.get_parameter(name))


def test_adamw_decays_matrices_alone_wherever_shards_end(family, out):
    # A large eps keeps Adam from blowing up the rounding noise in a zero gradient.
    adamw = "optimizer.name=adamw optimizer.lr=0.01 optimizer.eps=1e-3 optimizer.weight_decay=0.5"
    family("gpt2").check(out, "dp=3 tp=2 zero=2 train.global_batch=6", adamw)


def test_norms_of_heads_sum_their_gradients_and_stay_equal(family, out):
    case = family("qwen3")
    case.check(out, "dp=2 tp=2 zero=1")
    case.compile(out / "again", "tp=2")
    first, second = run_program(out / "again", around=probes.owned_weights)
    name = "model.layers.0.self_attn.q_norm.weight"
    assert torch.equal(first[name], second[name])


@pytest.mark.parametrize("key_heads", [1, 2])
def test_fewer_key_heads_than_ranks(family, out, key_heads):
    family("llama", num_attention_heads=8, num_key_value_heads=key_heads).check(out, "tp=4")


def test_a_row_split_bias_is_added_once(family, out):
    family("gpt2").check(out, "tp=4")


def test_vocabulary_padding_gets_no_probability(family, out, tmp_path):
    config = family("llama").module.config
    case = hugging_face_case(tmp_path, config)
    torch.nn.init.zeros_(case.module.lm_head.weight)
    case.module.save_pretrained(tmp_path / "hf")
    case.check(out, "tp=2")
    outcome = read_outcome(out)
    assert outcome.losses[0] == pytest.approx(math.log(101), rel=1e-6)
    assert outcome.weights["lm_head.weight"].shape == (101, 32)


def test_fused_projections_keep_their_order(family, out, tmp_path):
    case = family("phi3")
    case.check(out, "tp=2")
    run_program(out, "--run-dir", tmp_path / "still", "optimizer.lr=0")
    export(tmp_path / "still", tmp_path / "export")
    exported = load_file(tmp_path / "export" / "model.safetensors")
    assert exported.keys() == case.module.state_dict().keys()
    assert all(torch.equal(exported[name], p) for name, p in case.module.named_parameters())


def test_fresh_weights_do_not_depend_on_the_layout(tmp_path):
    def start(layout):
        model = {"spec": "gpt", "args": {"vocab": 257, "layers": 2, "hidden": 24, "heads": 3}}
        config = {"model": model, "train": {"steps": 1, "seq_len": 8}, "optimizer": {"lr": 0}}
        out = compile_program(config, [*expand([layout]), f"out={tmp_path / layout[:2]}"]).out
        run_program(out)
        return read_outcome(out).weights

    alone = start("zero=0")
    for layout in ("tp=2", "pp=2", "dp=2 zero=3"):
        weights = start(layout)
        assert all(torch.equal(weights[name], alone[name]) for name in alone), layout
    assert not torch.equal(alone["blocks.0.up.weight"], alone["blocks.1.up.weight"])
    assert not torch.equal(*alone["blocks.0.up.weight"].chunk(2))


DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.5)


def test_dropout_masks_agree_only_where_ranks_hold_the_same_values(family, out):
    family("gpt2", **DROPOUT).compile(out, "dp=2 tp=2")
    first, tp_peer, dp_peer, _ = run_program(out, around=probes.dropout_masks)
    is_split = [mask.ndim == 4 for mask in first]  # attention weights, by head
    assert any(is_split) and not all(is_split)
    assert [not torch.equal(a, b) for a, b in zip(first, tp_peer, strict=True)] == is_split
    assert not any(torch.equal(a, b) for a, b in zip(first, dp_peer, strict=True))
    assert len({mask.numpy().tobytes() for mask in first}) == len(first)


def test_recompute_replays_dropout_exactly(family, tmp_path):
    outcomes = []
    for mode in ("none", "full"):
        family("gpt2", **DROPOUT).compile(tmp_path / mode, f"tp=2 pp=2 recompute={mode}")
        run_program(tmp_path / mode)
        outcomes.append(read_outcome(tmp_path / mode))
    kept, recomputed = outcomes
    assert kept.losses == recomputed.losses
    assert all(torch.equal(kept.weights[name], recomputed.weights[name]) for name in kept.weights)


def test_each_dropout_inside_a_custom_function_draws_its_own_mask(net, out):
    net("Dropping").compile(out, "tp=2 sequence=true")
    masks = [mask for rank in run_program(out, around=probes.dropout_masks) for mask in rank]
    assert len({mask.numpy().tobytes() for mask in masks}) == len(masks) > 0
