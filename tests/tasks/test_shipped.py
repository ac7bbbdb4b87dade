"""The shipped `bert` and `t5` against transformers' classes of the same design."""

import torch
from torch import nn
from transformers import (
    MBartConfig,
    MBartForConditionalGeneration,
    MegatronBertConfig,
    MegatronBertForMaskedLM,
)

from shardwright.compiler.dsl import build_model
from tests.support.oracle import VOCAB, randomize
from tests.tasks.support import CONFIGS, SPEC

IDS = torch.arange(4, 18).view(2, 7)
MASK = (torch.arange(7) < torch.tensor([[7], [3]])).long()


def shipped(name, **arguments):
    return randomize(build_model(name, SPEC | {"ffn": 48, "context": 32} | arguments)).eval()


def lend(ours, theirs, names):
    """`names` has the path in `theirs` of each module of `ours`."""
    for mine, other in names.items():
        theirs.get_submodule(other).load_state_dict(ours.get_submodule(mine).state_dict())


def test_bert_is_megatron_bert():
    ours = shipped("bert", layers=4, norm_eps=1e-12)
    theirs = MegatronBertForMaskedLM(MegatronBertConfig(vocab_size=VOCAB, **CONFIGS["bert"])).eval()
    nn.init.zeros_(theirs.bert.embeddings.token_type_embeddings.weight)
    ends = {
        "places": "bert.embeddings.position_embeddings",
        "norm": "bert.encoder.ln",
        "dense": "cls.predictions.transform.dense",
        "head_norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
    }
    lend(ours, theirs, ends)
    layer = {name: f"attention.self.{name}" for name in ("query", "key", "value")}
    layer |= {"ln1": "attention.ln", "proj": "attention.output.dense", "ln2": "ln"}
    layer |= {"up": "intermediate.dense", "down": "output.dense"}
    for mine, other in zip(ours.blocks, theirs.bert.encoder.layer, strict=True):
        lend(mine, other, layer)
    torch.testing.assert_close(ours(IDS, MASK), theirs(IDS, MASK).logits)


def attention_names(mine, other):
    parts = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "proj": "out_proj"}
    return {f"{mine}.{a}": f"{other}.{b}" for a, b in parts.items()}


def test_t5_is_mbart_without_the_norms_of_its_embeddings():
    ours = shipped("t5")
    theirs = MBartForConditionalGeneration(MBartConfig(vocab_size=VOCAB, **CONFIGS["bart"])).eval()
    model, theirs.final_logits_bias = theirs.model, ours.head.bias.detach()
    ends = {"tokens": "shared", "encoder_norm": "encoder.layer_norm", "norm": "decoder.layer_norm"}
    lend(ours, model, ends)
    both = attention_names("attn", "self_attn")
    both |= {"ln1": "self_attn_layer_norm", "mlp.up": "fc1", "mlp.down": "fc2"}
    crossing = attention_names("cross", "encoder_attn") | {"ln2": "encoder_attn_layer_norm"}
    for layers, stack, names in (
        (ours.encoder, model.encoder, both | {"ln2": "final_layer_norm"}),
        (ours.decoder, model.decoder, both | crossing | {"ln3": "final_layer_norm"}),
    ):
        stack.layernorm_embedding = nn.Identity()
        stack.embed_positions.weight.data[stack.embed_positions.offset :] = ours.places.weight
        for mine, other in zip(layers, stack.layers, strict=True):
            lend(mine, other, names)
    torch.testing.assert_close(ours(IDS, MASK, IDS[:, 2:]), theirs(IDS, MASK, IDS[:, 2:]).logits)
