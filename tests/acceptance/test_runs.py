"""Faults under the real launchers, and the real TensorBoard and Weights & Biases, offline."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from shardwright.backends.runtime.checkpoint import list_checkpoints
from shardwright.backends.runtime.monitor.metrics import last_step
from tests.faults.support import compile_gpt, numbers
from tests.runtime.toy import read_metrics
from tests.support.ranks import HOST, LOOPBACK, run_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", f"--rdzv-endpoint={HOST}:0", f"--local-addr={HOST}"]
SHARDWRIGHT = [sys.executable, "-c", "from shardwright.compiler.cli import main; exit(main())"]
ENDLESS = "train.steps=1000000"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_gpt(tmp_path_factory.mktemp("runs") / "out", "parallel.dp=2")


@contextmanager
def training(command, run, *flags):
    """The launcher and its ranks' pids, once the run has taken ten steps."""
    command = [*map(str, command), "--run-dir", str(run), *flags]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, **pipes) as job:
        try:
            while last_step(run / "metrics.jsonl") < 10:
                assert job.poll() is None, job.stdout.read()
                time.sleep(0.05)
            children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
            yield job, [int(pid) for pid in children.split()]
        finally:
            job.kill()


def test_torchrun_restarts_after_a_rank_is_killed(program, tmp_path):
    flags = "train.steps=80", "checkpoint.every=4"
    command = [*TORCHRUN, "--max-restarts=1", program / "train.py"]
    with training(command, tmp_path / "killed", *flags) as (job, ranks):
        os.kill(ranks[0], signal.SIGKILL)
        output, _ = job.communicate(timeout=300)
    assert job.returncode == 0 and "Resuming from" in output, output
    assert "Traceback" not in output
    run_program(program, "--run-dir", tmp_path / "whole", flags[0], strict=False)
    assert numbers(tmp_path / "killed") == numbers(tmp_path / "whole")


@pytest.mark.parametrize("launcher", ["torchrun", "shardwright"])
def test_sigterm_to_the_launcher_saves_and_stops(program, tmp_path, launcher):
    commands = {
        "torchrun": [*TORCHRUN, program / "train.py"],
        "shardwright": [*SHARDWRIGHT, "run", program],
    }
    with training(commands[launcher], tmp_path, ENDLESS) as (job, _):
        job.terminate()
        output, _ = job.communicate(timeout=300)
    step = last_step(tmp_path / "metrics.jsonl")
    assert f"Stopped by SIGTERM at step {step} " in output
    assert list(list_checkpoints(tmp_path)) == [step]
    assert job.returncode == (launcher == "torchrun")


def test_the_ranks_of_a_killed_launcher_free_the_run_folder(program, tmp_path):
    with training([*SHARDWRIGHT, "run", program], tmp_path, ENDLESS) as (job, _):
        job.kill()
        output, _ = job.communicate(timeout=60)  # the ranks hold the pipe open
    assert "has gone" in output
    run_program(program, "--run-dir", tmp_path)


def test_a_frozen_rank_is_named(program, tmp_path):
    flags = ENDLESS, "faults.hang_minutes=0.25"
    with training([*SHARDWRIGHT, "run", program], tmp_path, *flags) as (job, ranks):
        os.kill(ranks[1], signal.SIGSTOP)
        output, _ = job.communicate(timeout=300)
    assert job.returncode == 1
    assert "rank 0 (dp=0" in output and "these ranks did not answer: 1" in output, output


@pytest.mark.skipif(not find_spec("tensorboard"), reason="needs tensorboard")
def test_tensorboard_shows_what_metrics_jsonl_holds_after_a_rollback(program, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_program(program, "--run-dir", tmp_path, "checkpoint.every=1")
    run_program(program, "--run-dir", tmp_path, "--roll-back-to", 2)
    shown = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    expected = [(line["step"], line["loss"]) for line in read_metrics(tmp_path)]
    assert [(event.step, event.value) for event in shown] == expected


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_weights_and_biases_gets_each_step(program, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    run_program(program, "--run-dir", tmp_path, "monitor.wandb=trial")
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (tmp_path / "wandb/run-id").read_text() in log.name
    for line in read_metrics(tmp_path):
        assert json.dumps(line["loss"]).encode() in log.read_bytes()
