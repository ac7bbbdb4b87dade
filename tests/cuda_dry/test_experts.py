"""A mixture of experts steps on CUDA, and the host waits only for its counts."""

import pytest

from tests.cuda_dry.dry import dry_run
from tests.cuda_dry.test_steps import compile_model


@pytest.mark.parametrize(
    ("settings", "is_one_kernel"),
    [
        ("precision=bf16 zero=3 sequence=true activations=cpu", True),
        ("precision=fp16 schedule=zbv recompute=full", False),
        ("precision=bf16 backend.compile=true", True),
    ],
)
def test_experts_step(settings, is_one_kernel, tmp_path):
    out = compile_model(tmp_path, "mixtral", settings, "balance_loss=0.01")
    assert ("aten._grouped_mm" in dry_run(out, 0)) == is_one_kernel


@pytest.mark.parametrize("settings", ["precision=bf16 zero=1", "cp=2 zero=3 recompute=full"])
def test_dealt_out_experts_step(settings, tmp_path):
    out = compile_model(tmp_path, "mixtral", settings, "ep=2 balance_loss=0.01")
    assert "c10d.alltoall_base_" in dry_run(out, 0)
