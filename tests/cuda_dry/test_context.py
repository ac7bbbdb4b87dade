"""Each way in which attention meets other ranks' positions steps on CUDA with no host sync."""

import pytest

from tests.cuda_dry.dry import dry_run
from tests.cuda_dry.test_steps import compile_model
from tests.support.oracle import MASKED


@pytest.mark.parametrize(
    ("model", "settings", "transfer"),
    [
        ("gpt2", "cp=2 precision=bf16 zero=3 sequence=true", "c10d.alltoall_base_"),
        ("llama", "cp=4 precision=bf16 zero=1", "c10d.send"),
        ("llama", "cp=2 recompute=full", "c10d.send"),
        ("llama", f"cp=2 precision=fp16 {MASKED}", "c10d._allgather_base_"),
    ],
)
def test_context_steps(model, settings, transfer, tmp_path):
    out = compile_model(tmp_path, model, "dp=1 pp=1", settings)
    assert transfer in dry_run(out, 1)
