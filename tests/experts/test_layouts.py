"""Unmodified mixtures of experts match the plain model, their balance loss included."""

import torch
from transformers import AutoModelForCausalLM

from shardwright.compiler.export import export
from tests.experts.support import mixture_case
from tests.support.division import layer_division
from tests.support.oracle import MASKED, read_outcome

BALANCED = "balance_loss=0.5"


def assert_experts_are_split(compiled):
    assert "experts" in {op.kind for op in layer_division(compiled).split}


def test_mixtral_matches_with_three_axes_and_its_export_opens(tmp_path, out):
    layout = "tp=2 pp=2 dp=2 zero=3 sequence=true schedule=zero_bubble"
    assert_experts_are_split(mixture_case(tmp_path, "mixtral").check(out, layout, BALANCED))
    export(out, tmp_path / "export")
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    trained = read_outcome(out).weights
    for name, parameter in opened.named_parameters():
        assert torch.equal(parameter, trained[name]), name


def test_biases_interleaved_halves_and_a_padded_width(tmp_path, out):
    settings = "tp=2 recompute=full optimizer.weight_decay=0.5"
    assert_experts_are_split(mixture_case(tmp_path, "gpt_oss").check(out, settings))


def test_an_expert_without_tokens_stays_as_it_was(tmp_path, out):
    case = mixture_case(tmp_path, "glm4_moe")
    case.module.model.layers[0].mlp.gate.e_score_correction_bias[1] = -10
    case.module.save_pretrained(tmp_path / "hf")
    case.check(out, BALANCED, "debug.detect_nan=true")
    name = "model.layers.0.mlp.experts.down_proj"
    moved = read_outcome(out).weights[name] != case.module.get_parameter(name)
    assert moved.flatten(1).any(1).tolist() == [True, False, True, True]


def test_the_balance_loss_counts_only_unmasked_targets_and_check_agrees(tmp_path, out, checked):
    case = mixture_case(tmp_path, "qwen3_moe").as_documents(tmp_path)
    case.check(out, MASKED, BALANCED, "train.steps=1")
    assert checked(out, steps=1).fault is None
