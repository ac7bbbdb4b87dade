import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwright.ir.diagnostics import UserError
from tests.support.families import FAMILIES, tiny_config
from tests.trace.checks import VOCAB, assert_same_as_eager, ops_of, traced

DROPOUT = {
    "gpt2": {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
    "opt": {"dropout": 0.1},
}


def build(family, **settings):
    settings = DROPOUT.get(family, {}) | settings
    config = tiny_config(family, vocab_size=VOCAB, num_hidden_layers=2, pad_token_id=0, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def logits(model, ids):
    return model(ids, use_cache=False).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match(family):
    # OPT draws for LayerDrop in every layer; the graph keeps the draws, so dropout masks agree.
    assert_same_as_eager(build(family), logits)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_tables_that_depend_on_the_length(rope):
    assert_same_as_eager(build("llama", rope_parameters=rope | {"rope_theta": 1e4}), logits)


def test_attention_stays_whole_causal_and_grouped():
    first, _ = ops_of(traced(build("llama"), logits), "scaled_dot_product_attention")
    query, key, _, mask, _, is_causal = first.args
    assert (query.shape[1], key.shape[1], mask, is_causal) == (4, 2, None, True)
    assert first.origin.module == "model.layers.0.self_attn"


def test_blooms_gelu_keeps_its_own_backward():
    functions = ops_of(traced(build("bloom"), logits), "function")
    assert [op.args[0] for op in functions] == ["GeLUFunction"] * 2


def test_tied_weights_appear_once():
    graph = traced(build("gpt2"), logits)
    assert "lm_head.weight" not in graph.parameters
    assert [op.args[0] for op in ops_of(graph, "weight")].count("transformer.wte.weight") == 1


def test_layerdrop_is_refused():
    with pytest.raises(UserError, match="depends on random numbers") as caught:
        traced(build("opt", layerdrop=0.1), logits)
    assert "self.layerdrop" in caught.value.locations[0].text


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_sequence_beyond_the_position_table_is_refused(family):
    model = build(family, max_position_embeddings=16)
    traced(model, logits, (1, 16))
    with pytest.raises(UserError) as caught:
        traced(model, logits, (1, 19))
    assert caught.value.key == "train.seq_len"
    assert caught.value.help == "lower `train.seq_len` by at least 3"
