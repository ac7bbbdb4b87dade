"""The plan, against the tensors that are really alive and against ZeRO's published table."""

import csv
import importlib
import json
import os

import pytest

from shardwright.compiler import compile_program
from tests.support.live_bytes import LiveBytes
from tests.support.oracle import overrides
from tests.support.ranks import run_program

GPT = {
    "spec": "gpt",
    "args": {"layers": 4, "hidden": 32, "heads": 2, "context": 64, "dropout": 0.1},
}
LLAMA = {"spec": "llama", "args": {"layers": 4, "hidden": 64, "heads": 4, "kv_heads": 2, "ffn": 96}}
SORTING = {"module": {"_target_": "tests.support.nets.Sorting"}}


def peak_in_a_step(train):
    """The most live tensor bytes in any step, with all that the rank made before it."""
    stage = importlib.import_module("stages").STAGES
    peaks = []

    def measured(step):
        def run(self, batch):
            live.reset_peak()
            result = step(self, batch)
            peaks.append(live.peak)
            return result

        return run

    for kind, step in [(kind, kind.step) for kind in stage]:
        kind.step = measured(step)
    with LiveBytes() as live:
        train()
    return int(os.environ["RANK"]), max(peaks)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (LLAMA, "dp=2"),
        (GPT, "dp=2 zero=1 recompute=selective"),
        (LLAMA, "dp=2 zero=2 recompute=full precision=bf16 train.reduce_precision=bf16"),
        (LLAMA, "dp=2 zero=3 prefetch=2 train.seq_len=8"),
        (GPT, "tp=2 sequence=true loss_chunk=16 precision=fp16"),
        (GPT, "pp=2 schedule=gpipe activations=cpu"),
        (LLAMA, "pp=2 schedule=1f1b optimizer=cpu params=cpu"),
        (GPT, "pp=2 schedule=interleaved recompute=full"),
        (LLAMA, "pp=2 schedule=zero_bubble recompute=selective"),
        (GPT, "pp=2 schedule=zbv"),
        (SORTING, "schedule=gpipe activations=nvme"),
        (LLAMA, "recompute=auto budget=3.1MB"),
        (LLAMA, "optimizer=nvme params=nvme activations=nvme precision=bf16"),
    ],
    ids=lambda value: value.get("spec", "module") if isinstance(value, dict) else value,
)
def test_the_planned_peak_is_within_5_percent(model, layout, out):
    train = {"steps": 2, "seq_len": 64, "global_batch": 4}
    conf = {"model": model, "train": train, "out": str(out)}
    manifest = compile_program(conf, overrides(out, layout)).manifest
    ranks_in_a_stage = manifest["world_size"] // len(manifest["stages"])
    for rank, measured in run_program(out, around=peak_in_a_step, strict=False):
        planned = manifest["stages"][rank // ranks_in_a_stage]["resident_bytes"]
        assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("zero", "whole", "sliced"), [(0, 16, 0), (1, 4, 12), (2, 2, 14), (3, 0, 16)]
)
def test_model_state_follows_zeros_table(zero, whole, sliced, out):
    """Bytes for each parameter, from Rajbhandari et al. (arXiv 1910.02054), table 1."""
    sizes = {"layers": 36, "hidden": 4096, "heads": 32, "vocab": 51200, "context": 8}
    conf = {"model": {"spec": "gpt", "args": sizes}, "train": {"seq_len": 8}, "out": str(out)}
    manifest = compile_program(conf, overrides(out, f"dp=64 zero={zero} precision=bf16")).manifest
    parameters, memory = manifest["parameters"], manifest["stages"][0]["memory"]
    assert parameters == pytest.approx(7.5e9, rel=0.01)
    norms = (2 * 36 + 1) * 2 * 4096  # in fp32, and sharded no further than stage 1
    fp32_gradients = 2 / (64 if zero >= 2 else 1)
    expected = (whole + sliced / 64 + fp32_gradients) * (parameters - norms)
    expected += (8 + 8 / (64 if zero else 1)) * norms
    state = memory["parameters"] + memory["gradients"] + memory["optimizer"]
    assert state == pytest.approx(expected, rel=1e-4)


def test_the_manifest_and_its_timeline_agree(family, out):
    family("llama").compile(out, "dp=2 pp=2 zero=3 optimizer=cpu")
    for stage in json.loads((out / "manifest.json").read_text())["stages"]:
        with (out / stage["timeline"]).open() as file:
            rows = [(row.pop("instruction"), row) for row in csv.DictReader(file)]
        usages = [(at, {kind: int(size) for kind, size in row.items()}) for at, row in rows]
        assert (stage["peak_at"], stage["memory"]) in usages
        on_device = [sum(usage.values()) - usage["host"] - usage["disk"] for _, usage in usages]
        assert max(on_device) == stage["peak_bytes"] > min(on_device)
        assert (
            stage["memory"]["gradients"] == stage["memory"]["optimizer"] == 0 < stage["host_bytes"]
        )


@pytest.mark.parametrize(
    ("recipe", "parameters", "memory"), [("13b-32gb", 13e9, 32e9), ("70b-nvme", 70e9, 80e9)]
)
def test_a_recipe_fits_one_gpu(recipe, parameters, memory, out):
    manifest = compile_program(recipe, [f"out={out}"]).manifest
    assert manifest["parameters"] == pytest.approx(parameters, rel=0.02)
    assert (manifest["world_size"], manifest["device"], manifest["fits"]) == (1, "cuda", True)
    assert manifest["stages"][0]["peak_bytes"] < memory
