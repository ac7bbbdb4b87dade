"""A model with its own loss steps on CUDA with no host sync."""

from dataclasses import replace
from importlib import import_module

import pytest

from shardwright.compiler.task import task_of
from tests.cuda_dry.test_steps import assert_steps
from tests.custom.support import custom_case
from tests.support.stepping import Program


def named_batch(program, step):
    settings = program.settings
    sizes = program.layout["micro_batches"], settings["train"]["micro_batch"]
    fields, unread = task_of(settings).blank(*sizes), settings["data"]["prepared"]["unread"]
    batch = import_module("runtime.data").Batch(
        program.mesh, fields, seed=0, step=step, unread=unread
    )
    assert (batch[0]["image"].device.type, batch[0]["unused"].device.type) == ("cuda", "cpu")
    alone = replace(batch[0], ids=batch[0]["unused"])  # a field on the host that comes first
    assert alone.seeds(0).device.type == "cuda"
    return batch


@pytest.mark.parametrize(
    ("returns", "settings"),
    [
        ("by_rarity", "precision=fp16 sequence=true eval.fraction=0.1 activations=cpu"),
        ("by_worth", "precision=bf16 zero=3 backend.compile=true"),
    ],
)
def test_each_stage_steps(returns, settings, tmp_path, out, monkeypatch):
    monkeypatch.setattr(Program, "batch", named_batch)
    case = custom_case(tmp_path, returns=returns)
    case.compile(out, "dp=2 tp=2 pp=2 cluster.device=cuda", settings)
    assert_steps(out)
