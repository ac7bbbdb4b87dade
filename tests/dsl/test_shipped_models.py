import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from shardwright.compiler.dsl import build_model
from tests.dsl.helpers import EXAMPLE, randomise, token_ids

GPT2_NAMES = {
    "tokens": "transformer.wte",
    "places": "transformer.wpe",
    "blocks": "transformer.h",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "ln1": "ln_1",
    "qkv": "attn.c_attn",
    "proj": "attn.c_proj",
    "ln2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def as_gpt2(tensors):
    """GPT-2 has other names, and stores its blocks' matrices transposed."""
    return {
        ".".join(GPT2_NAMES.get(part, part) for part in name.split(".")): (
            tensor.t() if name.startswith("blocks") else tensor
        )
        for name, tensor in tensors.items()
    }


def gradients(model, logits):
    F.cross_entropy(logits.flatten(0, 1), token_ids().roll(1).flatten()).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_function(ours, theirs, rename=dict):
    theirs.load_state_dict(rename(randomise(ours).state_dict()))
    logits, expected = ours(token_ids()), theirs(token_ids()).logits
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(rename(gradients(ours, logits)), gradients(theirs, expected))


@pytest.mark.parametrize("spec", ["gpt", str(EXAMPLE)], ids=["shipped", "example"])
def test_gpt_is_gpt2(spec):
    ours = build_model(spec, {"vocab": 11, "layers": 2, "hidden": 24, "heads": 3, "context": 8})
    config = transformers.GPT2Config(
        vocab_size=11, n_layer=2, n_embd=24, n_head=3, n_positions=8, activation_function="gelu"
    )
    assert_same_function(ours, transformers.GPT2LMHeadModel(config).eval(), as_gpt2)


@pytest.mark.parametrize(("kv_heads", "tied"), [(4, False), (2, True), (1, False)])
def test_llama_is_llama(kv_heads, tied):
    sizes = {"vocab": 11, "layers": 2, "hidden": 32, "heads": 4, "ffn": 40}
    ours = build_model("llama", {**sizes, "kv_heads": kv_heads, "rope_theta": 50, "tied": tied})
    config = transformers.LlamaConfig(
        vocab_size=11,
        num_hidden_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        intermediate_size=40,
        num_key_value_heads=kv_heads,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
    )
    assert_same_function(ours, transformers.LlamaForCausalLM(config))


@pytest.mark.parametrize("heads", [4, 6])
def test_bloom_is_bloom(heads):
    ours = build_model("bloom", {"vocab": 11, "layers": 2, "hidden": 24, "heads": heads})
    config = transformers.BloomConfig(vocab_size=11, n_layer=2, hidden_size=24, n_head=heads)
    assert_same_function(ours, transformers.BloomForCausalLM(config))


def test_bloom_has_its_published_size_here_and_in_transformers():
    config = transformers.BloomConfig(vocab_size=250880, n_layer=70, hidden_size=14336, n_head=112)
    with torch.device("meta"):
        ours = build_model("bloom", {"vocab": 250880, "layers": 70, "hidden": 14336, "heads": 112})
        theirs = transformers.BloomForCausalLM(config)
    for model in (ours, theirs):
        assert sum(parameter.numel() for parameter in model.parameters()) == 176_247_271_424


@pytest.mark.parametrize(
    ("spec", "args", "count"),
    [
        ("gpt", {"vocab": 50257, "context": 1024}, 124_439_808),
        ("llama", {"vocab": 32000, "layers": 32, "hidden": 4096, "heads": 32}, 6_738_415_616),
    ],
)
def test_defaults_give_the_published_sizes(spec, args, count):
    with torch.device("meta"):
        model = build_model(spec, args)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize(("spec", "args"), [("gpt", {}), ("llama", {"tied": True})])
def test_a_tied_model_starts_near_the_uniform_loss(spec, args):
    torch.manual_seed(0)
    model = build_model(spec, {"layers": 2, "hidden": 64, "heads": 4, **args})
    ids = token_ids(vocab=256, length=65)
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    assert loss.item() == pytest.approx(math.log(256), abs=0.1)


def test_dropout_acts_in_training_only():
    model = build_model("gpt", {"layers": 1, "hidden": 16, "heads": 2, "dropout": 0.5})
    assert not torch.equal(model(token_ids()), model(token_ids()))
    model.eval()
    assert torch.equal(model(token_ids()), model(token_ids()))
