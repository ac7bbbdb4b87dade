"""With the sequence split over cp, a program equals the plain model."""

import pytest
from transformers import DeepseekV3Config

from shardwright.compiler.check.dry import dry_run
from shardwright.ir import context
from tests.support.oracle import MASKED, VOCAB, hugging_face_case
from tests.support.thorough import thorough

SHORT = "train.steps=2 train.global_batch=4"
HEADS, RING, GATHER = {"to_heads", "to_positions"}, {"ring_attention"}, {"gather_positions"}


def ways(compiled):
    blocks = compiled.lowered.program.graph.blocks.values()
    return {op.kind for block in blocks for op in block.forward.ops} & context.COMMUNICATING


@pytest.mark.parametrize(
    ("name", "layout", "way"),
    [
        ("llama", "cp=2 zero=2 loss_chunk=4 z_loss=0.1", HEADS),
        ("llama", "cp=4 zero=3 zero_group=2 recompute=full", RING),  # Its runs are 1 and 2 long.
        ("gpt2", "cp=2 tp=2 sequence=true pp=2 schedule=zbv zero=1", HEADS),
        thorough("qwen3", "cp=2 tp=2 dp=2 zero=3 recompute=selective", RING),
        ("mistral", "cp=3 schedule=gpipe activations=cpu", GATHER),  # a sliding window
        ("bloom", "cp=2 tp=2", GATHER),  # ALiBi, in matmuls and a softmax
    ],
)
def test_a_layout_matches_and_communicates_as_planned(family, out, name, layout, way):
    compiled = family(name, num_hidden_layers=2 + 2 * ("pp" in layout)).check(out, SHORT, layout)
    assert ways(compiled) == way
    assert dry_run(out) is None


@pytest.mark.parametrize(
    ("name", "layout"), [("gpt2", "cp=2 dp=2"), ("SequenceFirst", "cp=2 attention=math")]
)
def test_masked_documents_and_targets_match(packed, out, name, layout):
    assert ways(packed(name).check(out, MASKED, layout)) == GATHER


@pytest.mark.parametrize(("layout", "way"), [("cp=2 tp=2", HEADS), thorough("cp=3", RING)])
def test_values_narrower_than_their_keys_take_the_fused_kernel(tmp_path, out, layout, way):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 6}
    latent = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
    sizes = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24}
    config = DeepseekV3Config(**sizes, **heads, **latent, num_hidden_layers=2)
    assert ways(hugging_face_case(tmp_path, config).check(out, SHORT, layout)) == way


def test_check_puts_the_positions_together(family, out, checked):
    layout = "cp=2 tp=2 sequence=true precision=bf16 train.global_batch=2"
    compiled = family("llama", num_hidden_layers=2).compile(out, layout)
    report = checked(out, steps=1)
    assert report.fault is None, f"{report}\n{report.fault}"
    outputs = {each.key.subject for each in report.measurements if each.key.kind == "output"}
    assert outputs == set(range(len(compiled.lowered.program.graph.calls) - 1))
