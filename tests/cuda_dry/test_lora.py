"""Adapters step on CUDA beside frozen weights, with no host sync."""

import pytest

from tests.cuda_dry.test_steps import ADAMW, assert_steps, compile_model


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", "precision=bf16 zero=3 recompute=full"),
        ("llama", "precision=fp16 zero=2 sequence=true model.lora.dropout=0.1"),
        ("gpt2", "precision=bf16 zero=1 params=cpu schedule=zero_bubble"),
    ],
)
def test_adapters_step(model, settings, tmp_path):
    assert_steps(compile_model(tmp_path, model, settings, "model.lora.rank=8"), ADAMW)
