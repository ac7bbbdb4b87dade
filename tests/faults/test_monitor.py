"""What a run reports about itself."""

import itertools
import json
import sys
import time
from collections import Counter
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.monitor.boards import Boards, require_boards
from shardwright.backends.runtime.monitor.plan import known_peak
from shardwright.backends.runtime.monitor.waits import Waits
from shardwright.compiler.dsl import build_model
from tests.faults.support import SIZES, before_updates, compile_gpt, failure, patch, rank
from tests.runtime import toy
from tests.support.ranks import run_program


def test_a_steps_figures_and_its_trace(split_gpt, tmp_path):
    def slow(function, *args, **kwargs):
        time.sleep(0.1 * rank())  # four times in a step
        return function(*args, **kwargs)

    def around(train):
        patch("runtime.attention", "forward", slow)
        train()

    flags = "--run-dir", tmp_path, "train.steps=3", "monitor.profile_steps=[3]"
    run_program(split_gpt, *flags, "monitor.peak_tflops=2", around=around, strict=False)
    manifest, line = (
        json.loads((split_gpt / "manifest.json").read_text()),
        toy.read_metrics(tmp_path)[1],
    )
    assert line["slowest_rank"] == 1 and line["slowest_seconds"] >= 0.4
    assert 0.1 < line["wait_seconds"] < line["step_seconds"]
    assert line["mfu"] == pytest.approx(manifest["model_flops"] / line["step_seconds"] / 4e12)
    assert line["planned_bytes"] == manifest["stages"][0]["resident_bytes"]
    assert line["peak_bytes"] > 0

    [trace] = (tmp_path / "profiles").iterdir()
    assert trace.name == "step-3.rank-0.pt.trace.json"
    labels = Counter(event.get("name") for event in json.loads(trace.read_text())["traceEvents"])
    assert labels["layer_forward (blocks.0)"] == labels["layer_backward (blocks.1)"] == 2
    assert labels["optimizer.step"] == 1


def test_model_flops_are_the_plain_models_in_any_layout(split_gpt, out):
    with FlopCounterMode(display=False) as counter:
        build_model("gpt", SIZES)(torch.zeros(2, 8, dtype=torch.int64)).sum().backward()
    counts = {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}
    linears = counts["aten.mm"] + counts["aten.addmm"]
    causal_attention = 3 * 2 * SIZES["layers"] * 2 * 8 * 8 * SIZES["hidden"]
    layout = "parallel.dp=2", "parallel.pp=2", "memory.recompute=full", "memory.loss_chunk=4"
    for program in (split_gpt, compile_gpt(out, *layout)):
        manifest = json.loads((program / "manifest.json").read_text())
        assert manifest["model_flops"] == linears + causal_attention


def test_on_a_gpu_waits_are_timed_by_events_that_nobody_waits_for(monkeypatch):
    class Event:
        """It has no `synchronize`. Each is recorded a second after the one before."""

        clock = itertools.count(step=1000)

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = next(self.clock)

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(dist, "all_reduce", lambda async_op=False: None)
    waits = Waits(torch.device("cuda"))
    with waits.installed():
        for blocking in (3, 2):
            dist.all_reduce()  # between steps
            waits.start()
            for index in range(5):
                dist.all_reduce(async_op=index >= blocking)
            assert waits.stop() == blocking


def test_no_peak_is_made_up():
    assert known_peak("NVIDIA H100 80GB HBM3", "bf16") == 989
    assert known_peak("NVIDIA H100 PCIe", "bf16") is None
    assert known_peak("NVIDIA A100-SXM4-80GB", "fp32") is None


@pytest.mark.parametrize(
    ("layout", "name", "words"),
    [
        ({"dp": 2}, "layers.1.up", "along dp (ranks [0, 1])"),
        ({"tp": 2}, "layers.0.scale", "along tp (ranks [0, 1])"),
        ({"pp": 2}, "embed.table", "along pp (ranks [0, 1])"),
    ],
)
def test_drift_is_found_and_named(tmp_path, layout, name, words):
    @before_updates
    def nudged(step, optimizer):
        if step == 2 and rank() == 1:
            share = next(share for share in optimizer._model.shares if share.name == name)
            with share.weights.open("rw") as weights:
                weights[-1] += 0.01

    out, flags = toy.write_program(tmp_path, **layout), ["monitor.drift_every=1"]
    ending = failure(out, *flags, "monitor.on_drift=stop", around=nudged)
    assert f"error: after step 2, the copies of `{name}` {words}" in ending.output
    [line] = toy.read_metrics(out / "run")
    assert line["drift"] == 0 and "mfu" not in line
    assert not any((out / "run/checkpoints").iterdir())


def test_weights_and_biases_is_used_only_when_asked_and_cannot_end_a_run(
    tmp_path, monkeypatch, capsys
):
    wandb = mock.Mock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    config, boards = {"monitor.tensorboard": False, "monitor.wandb": None}, Boards()
    boards.open(tmp_path, 0, config)
    wandb.init.assert_not_called()

    for step in (0, 5):
        boards.close(failed=False)
        boards.open(tmp_path, step, config | {"monitor.wandb": "project"})
    first, resumed = wandb.init.call_args_list
    assert first == resumed and first.kwargs["project"] == "project"
    wandb.init.return_value.log.side_effect = OSError("no network")
    for step in (6, 7):
        boards.write({"step": step})
    wandb.init.return_value.log.assert_called_once_with({"step": 6})
    assert "Weights & Biases has stopped: no network" in capsys.readouterr().err

    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match="pip install wandb"):
        require_boards({"tensorboard": None, "wandb": "project"})
