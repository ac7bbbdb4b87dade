"""Muon steps on CUDA, and the host waits only where it holds the optimizer's state."""

import pytest

from tests.cuda_dry.test_steps import ADAMW, DISK, ON_HOST, assert_steps, compile_model


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("llama", "precision=fp16 zero=3", [ADAMW]),
        ("gpt2", "precision=bf16 zero=0 params=cpu", [ADAMW]),
        ("gpt2", "precision=bf16 zero=2 optimizer=nvme", [ON_HOST, *DISK]),
    ],
)
def test_muon_steps(model, settings, expected, tmp_path):
    out = compile_model(tmp_path, model, settings, "optimizer.name=muon")
    assert_steps(out, "c10d.alltoall_base_", "aten.addmm", *expected)
