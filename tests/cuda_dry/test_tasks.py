"""BERT and T5 step on CUDA with no host sync."""

from importlib import import_module

import pytest

from shardwright.compiler.task import task_of
from tests.cuda_dry.test_steps import assert_steps
from tests.support.stepping import Program
from tests.tasks.support import task_case


def padded_batch(program, step):
    sizes = program.layout["micro_batches"], program.settings["train"]["micro_batch"]
    fields = task_of(program.settings).blank(*sizes)
    return import_module("runtime.data").Batch(program.mesh, fields, seed=0, step=step, counted=1)


@pytest.mark.parametrize(
    ("name", "dropout", "settings"),
    [
        ("bert", "attention_probs_dropout_prob", "precision=bf16 zero=3 eval.fraction=0.1"),
        ("t5", "dropout_rate", "precision=bf16 zero=2 sequence=true recompute=selective"),
        ("t5", "dropout_rate", "precision=fp16 activations=cpu"),
    ],
)
def test_each_stage_steps(name, dropout, settings, tmp_path, out, monkeypatch):
    monkeypatch.setattr(Program, "batch", padded_batch)
    case = task_case(tmp_path, name, **{dropout: 0.1})
    case.compile(out, "dp=2 tp=2 pp=2 cluster.device=cuda", settings)
    assert_steps(out)
