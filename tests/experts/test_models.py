"""Loading, describing and refusing mixtures of experts, with no ranks."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from shardwright.compiler import compile_program
from shardwright.compiler.dsl import build_model
from shardwright.compiler.trace import trace
from shardwright.ir.diagnostics import UserError
from tests.dsl.test_shipped_models import assert_same_function
from tests.experts.support import MIXTURES, mixture_config
from tests.models.support import initial_weights, layout_entries, load_huggingface
from tests.support.families import tiny_config
from tests.support.oracle import hugging_face_case

SIZES = {"vocab": 11, "layers": 2, "hidden": 32, "heads": 4, "kv_heads": 2, "ffn": 48}
UP = "model.layers.1.mlp.experts.gate_up_proj"
STORED = "model.layers.1.block_sparse_moe.experts.{}.w3.weight"


@pytest.fixture
def saved(tmp_path):
    """With more than ten experts, whose keys do not sort as their numbers do."""
    plain = AutoModelForCausalLM.from_config(mixture_config("mixtral", num_local_experts=12))
    plain.save_pretrained(tmp_path)
    return plain


def test_a_rank_reads_its_box_from_matrices_that_are_stored_apart(saved, tmp_path):
    assert STORED.format(11) in load_file(tmp_path / "model.safetensors")
    model = load_huggingface(tmp_path)
    box = initial_weights(model, tmp_path).read(
        UP, layout_entries(model)[UP], (1, 40, 3), (10, 20, 5)
    )
    assert torch.equal(box, saved.get_parameter(UP)[1:11, 40:60, 3:8])


@pytest.mark.parametrize(
    ("expert", "replacement", "message"),
    [(7, None, r"is \[7, 96, 32\]"), (0, None, "missing"), (3, torch.zeros(47, 32), "do not fit")],
)
def test_a_missing_or_misshapen_expert_is_refused(saved, tmp_path, expert, replacement, message):
    state = load_file(tmp_path / "model.safetensors") | {STORED.format(expert): replacement}
    save_file(
        {k: v.clone() for k, v in state.items() if v is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=message):
        load_huggingface(tmp_path)


def test_the_shipped_mixtral_is_transformers():
    ours = build_model("mixtral", {**SIZES, "experts": 4})
    assert_same_function(
        ours, AutoModelForCausalLM.from_config(mixture_config("mixtral", vocab_size=11))
    )


def test_flops_count_the_active_parameters(out):
    def flops(spec, **args):
        conf = {"model": {"spec": spec, "args": SIZES | args}, "train": {"seq_len": 8}}
        conf["model"]["args"]["vocab"] = 256
        return compile_program(conf, [f"out={out}"]).manifest["stages"][0]["forward_flops"]

    routers = 2 * 2 * 8 * 32 * 16
    assert flops("mixtral", experts=16, top_k=3) == flops("llama", ffn=3 * 48) + routers


def test_a_dense_model_has_nothing_to_balance(family, out):
    with pytest.raises(UserError, match="no experts to balance"):
        family("llama").compile(out, "balance_loss=0.01")


def test_a_token_cannot_choose_more_experts_than_there_are():
    with pytest.raises(UserError, match="cannot build") as refusal:
        build_model("mixtral", {**SIZES, "experts": 2, "top_k": 3})
    assert "top_k=3 of 2" in refusal.value.note


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (lambda own, wide: wide.softmax(-1)[:, :48], "not elementwise: it uses `softmax`"),
        (lambda own, wide: wide[:, :48] * own.down_proj[0, 0], "parameters or buffers of its own"),
    ],
)
def test_an_activation_that_cannot_be_split_is_refused(monkeypatch, activation, message):
    with torch.device("meta"):
        model = build_model("mixtral", SIZES)
    monkeypatch.setattr(type(model.model.layers[0].mlp.experts), "_apply_gate", activation)
    with pytest.raises(UserError, match=message):
        trace(model, model, (1, 4))


@pytest.mark.parametrize("family", ["mixtral", "bloom"])
def test_layers_fold_though_an_operator_has_a_region(family, tmp_path, out):
    """The experts' activation is one, and so is the autograd.Function of BLOOM's GELU."""
    config = mixture_config(family) if family in MIXTURES else tiny_config(family)
    folded = hugging_face_case(tmp_path, config).compile(out).lowered.history["fold"]
    assert len({call.block for call in folded.calls if call.layer}) == 1
