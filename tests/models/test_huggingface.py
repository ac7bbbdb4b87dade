import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.models import load_model
from shardwright.ir.diagnostics import UserError
from tests.models.support import (
    assert_same_distribution,
    load_huggingface,
    load_net,
    starting_state,
    tensors_of,
    tiny_huggingface,
)
from tools.families.tiny import tiny_config


def write_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mixtral"])
def test_fresh_weights_follow_the_models_own_initialisation(tmp_path, family):
    plain = tiny_huggingface(family)
    plain.config.save_pretrained(tmp_path)
    model = load_huggingface(tmp_path, pretrained=False)
    state = starting_state(model, tmp_path)
    assert state.keys() == tensors_of(plain).keys()
    for name, parameter in plain.named_parameters():
        assert_same_distribution(state[name], parameter, name)
    for name, buffer in plain.named_buffers():
        assert torch.equal(state[name], buffer)
        assert torch.equal(model.buffer_values[name], buffer)
    assert not model.pretrained
    assert not model.unseeded


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gpt_neox"])
def test_pretrained_weights_are_read_in_fp32(tmp_path, family):
    plain = tiny_huggingface(family)
    for parameter in plain.parameters():
        parameter.data = parameter.data.bfloat16()
    plain.save_pretrained(tmp_path, max_shard_size="40KB")
    model = load_huggingface(tmp_path)
    expected = tensors_of(plain.float())
    torch.testing.assert_close(starting_state(model, tmp_path), expected, rtol=0, atol=0)
    assert model.pretrained
    assert model.module.training
    assert model.module.config.use_cache is False
    assert model.module.config._attn_implementation == ("eager" if family == "bloom" else "sdpa")


def test_a_base_models_checkpoint_with_old_masks_is_read(tmp_path):
    plain = tiny_huggingface("gpt2")
    plain.config.save_pretrained(tmp_path)
    state = plain.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 48, 48)}
    save_file(state, tmp_path / "model.safetensors")
    model = load_huggingface(tmp_path)
    torch.testing.assert_close(starting_state(model, tmp_path), tensors_of(plain))
    assert model.max_positions == 48
    assert model.tokenizer is None


def test_a_checkpoint_that_transformers_rearranges_is_refused_with_a_fix_that_works(tmp_path):
    plain = AutoModelForCausalLM.from_config(tiny_config("hrm_text"))
    plain.save_pretrained(tmp_path / "original")
    with pytest.raises(UserError, match="rearranging") as refusal:
        load_huggingface(tmp_path / "original")
    assert "save_original_format=False" in refusal.value.help
    plain.save_pretrained(tmp_path / "fixed", save_original_format=False)
    state = starting_state(load_huggingface(tmp_path / "fixed"), tmp_path)
    torch.testing.assert_close(state, tensors_of(plain))


def test_a_users_module_may_wrap_a_pretrained_model(tmp_path):
    plain = tiny_huggingface("llama")
    plain.save_pretrained(tmp_path)
    body = f"""
        from transformers import AutoModelForCausalLM
        self.inner = AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
    """
    state = starting_state(load_net(tmp_path, body), tmp_path)
    torch.testing.assert_close(state, {f"inner.{n}": t for n, t in tensors_of(plain).items()})


def test_176_billion_parameters_take_no_memory(tmp_path):
    write_config(tmp_path, model_type="bloom", hidden_size=14336, n_layer=70, n_head=112)
    model = load_huggingface(tmp_path, pretrained=False)
    assert sum(each.numel() for each in model.module.parameters()) == 176_247_271_424
    assert sum(map(len, model.files.values())) < 10_000


def test_overrides_reach_what_the_config_derives_from_them(tmp_path):
    write_config(tmp_path, model_type="llama", rope_theta=500.0)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = load_huggingface(tmp_path, pretrained=False, config=sizes).module.config
    assert (config.head_dim, config.num_key_value_heads) == (16, 4)
    assert config.rope_parameters["rope_theta"] == 500


def test_an_override_may_use_the_common_name_of_a_key(tmp_path):
    tiny_huggingface("gpt2").save_pretrained(tmp_path)
    model = load_huggingface(tmp_path, config={"num_hidden_layers": 1})
    assert len(model.module.transformer.h) == 1


@pytest.mark.parametrize(
    ("overrides", "key", "text"),
    [
        ({"n_layers": 1}, "model.config.n_layers", "did you mean `n_layer`"),
        ({"dtype": "bfloat16"}, "model.config.dtype", "train.precision"),
        ({"n_layer": "two"}, "model.config", "n_layer"),
        ({"n_head": 5}, "model.config", "divisible"),
        ({"n_layer": 3}, "model.hf", "lacks `transformer.h.2.ln_1.weight`"),
        ({"vocab_size": 7}, "model.hf", "[7, 64] in the model"),
    ],
)
def test_wrong_overrides_are_refused(tmp_path, overrides, key, text):
    tiny_huggingface("gpt2").save_pretrained(tmp_path)
    with pytest.raises(UserError) as refusal:
        load_huggingface(tmp_path, config=overrides)
    assert refusal.value.key == key
    assert text in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({}, "`model_type`"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never run"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "gpt2", "quantization_config": {"bits": 4}}, "quantised"),
        ({"model_type": "gpt2"}, "model.pretrained=false"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, config, text):
    write_config(tmp_path, **config)
    with pytest.raises(UserError) as refusal:
        load_huggingface(tmp_path)
    assert text in str(refusal.value)


def test_a_name_that_cannot_be_fetched_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be fetched"):
        load_model(ModelConfig(hf="not a/hub/name"), tmp_path)


def test_the_text_model_of_a_multimodal_one_is_read_back(tmp_path):
    """Its config has a type that `AutoModelForCausalLM` does not know."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 11}
    text = {**sizes, "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model("emu3", text_config=text))
    plain.save_pretrained(tmp_path)
    model = load_huggingface(tmp_path)
    assert type(model.module) is type(plain)
    torch.testing.assert_close(starting_state(model, tmp_path), tensors_of(plain), rtol=0, atol=0)
