"""Writes what all sides start from, and compiles ours."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

from bench import table
from bench.table import Workload


def write_inputs(folder: Path, workload: Workload, steps: int) -> None:
    """Save a model to `folder/model`, and to `folder/tokens.bin` one batch for `steps` steps."""
    config = LlamaConfig(
        vocab_size=table.VOCABULARY,
        hidden_size=workload.hidden,
        intermediate_size=workload.feed_forward,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.hidden // table.HEAD_SIZE,
        num_key_value_heads=table.KEY_VALUE_HEADS,
        tie_word_embeddings=False,
        use_cache=False,
    )
    torch.manual_seed(0)
    logging.disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder / "model")

    length = workload.global_batch * workload.sequence
    batch = np.random.default_rng(0).integers(table.VOCABULARY, size=length, dtype=np.uint16)
    np.resize(batch, steps * length + 1).tofile(folder / "tokens.bin")


def compile_ours(
    folder: Path, workload: Workload, steps: int, overrides: Sequence[str], out: Path
) -> None:
    from shardwright.compiler import compile_program

    conf = {
        "model": {"hf": str(folder / "model")},
        "data": {"path": str(folder / "tokens.bin"), "shuffle": False},
        "train": {
            "steps": steps,
            "seq_len": workload.sequence,
            "micro_batch": workload.micro_batch,
            "global_batch": workload.global_batch,
            "grad_clip": table.GRADIENT_CLIP,
        },
        "optimizer": {"name": "adamw", "lr": table.LEARNING_RATE, "betas": list(table.BETAS)},
        "out": str(out),
    }
    compile_program(conf, overrides)
