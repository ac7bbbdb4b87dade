"""Every stage of a program with all kinds of parallelism steps on CUDA with no host sync."""

import pytest
from transformers import BloomConfig, GPT2Config, LlamaConfig

from shardwright.compiler import compile_program
from tests.cuda_dry.dry import dry_run
from tests.support.ranks import RankFailure

SIZES = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
MODELS = {
    "llama": LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=96),
    "gpt2": GPT2Config(**SIZES, embd_pdrop=0.1, attn_pdrop=0.1, resid_pdrop=0.1),
    "bloom": BloomConfig(**SIZES),
}
RANKS = {"first stage": 0, "last stage": 7}


def compile_model(folder, model, zero=0, recompute="none", **parallel):
    MODELS[model].save_pretrained(folder / "model")
    conf = {
        "model": {"hf": str(folder / "model"), "pretrained": False},
        "parallel": {"dp": 2, "tp": 2, "pp": 2, "zero": zero, **parallel},
        "memory": {"recompute": recompute},
        "train": {"seq_len": 16, "micro_batch": 2, "global_batch": 12},
        "out": str(folder / "out"),
    }
    return compile_program(conf).out


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("model", MODELS)
def test_each_stage_steps(model, zero, recompute, tmp_path):
    out = compile_model(tmp_path, model, zero, recompute)
    for stage, rank in RANKS.items():
        operators = dry_run(out, rank)
        assert {"c10d.send", "c10d.recv_", "aten._fused_adamw_"} <= operators, stage


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved", "zero_bubble", "zbv"])
def test_each_schedule_steps_with_sequence_parallelism(schedule, tmp_path):
    out = compile_model(tmp_path, "gpt2", zero=3, schedule=schedule, sequence=True)
    for stage, rank in RANKS.items():
        assert {"c10d.send", "c10d.recv_", "aten._fused_adamw_"} <= dry_run(out, rank), stage


@pytest.mark.parametrize(
    ("sabotage", "fault"),
    [
        ("batch[0].ids.sum().item()", "host sync"),
        ("batch[0].ids + torch.arange(16)", "mixed devices"),
    ],
)
def test_a_sabotaged_program_fails(sabotage, fault, tmp_path):
    out = compile_model(tmp_path, "llama")
    with (out / "stages/__init__.py").open("a") as file:
        file.write(
            "import torch\n"
            "def sabotaged(self, batch, step=STAGES[0].step):\n"
            f"    {sabotage}\n"
            "    return step(self, batch)\n"
            "STAGES[0].step = sabotaged\n"
        )
    with pytest.raises(RankFailure, match=f"AssertionError: {fault}"):
        dry_run(out, RANKS["first stage"])
