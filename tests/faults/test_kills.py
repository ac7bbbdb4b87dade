"""Signals, dead ranks and hangs."""

import os
import pickle
import random
import runpy
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright.backends.runtime import rendezvous
from shardwright.backends.runtime.checkpoint import list_checkpoints
from shardwright.backends.runtime.faults.whereabouts import describe_unfinished
from tests.faults.support import before_updates, compile_gpt, failure, numbers, patch, rank
from tests.runtime import toy
from tests.support.ranks import run_program, run_ranks


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_at_random(seed, run):
    """Even seeds kill a rank some time after one of its updates; odd ones, as it touches a file.

    A run that gets too far first is killed there, so that steps are left for the kills to come.
    """
    dice = random.Random(seed)
    victim, countdown, delay = dice.randrange(2), dice.randrange(4), dice.uniform(0, 0.03)
    if seed % 2:
        victim, countdown = 0, dice.randrange(40)

    def is_due():
        nonlocal countdown
        countdown -= 1
        return rank() == victim and countdown == -1

    def on_audit(event, arguments):
        is_files = event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if is_files and str(run) in str(arguments[0]) and is_due():
            die()

    def on_update(step, _):
        if step > 3 * seed + 4 and rank() == victim:
            die()
        if seed % 2 == 0 and is_due():
            threading.Timer(delay, die).start()

    def around(train):
        if seed % 2:
            sys.addaudithook(on_audit)
        before_updates(on_update)(train)

    return around


def test_twenty_kills_change_no_bit(out, tmp_path):
    compile_gpt(out, "parallel.dp=2", "parallel.zero=2", "train.steps=64", "checkpoint.every=2")
    run, within_saves = tmp_path / "killed", 0
    run_program(out, "checkpoint.every=null", strict=False)
    for kill in range(20):
        flags = "--run-dir", run, "checkpoint.keep=1"
        ending = failure(out, *flags, around=killed_at_random(kill, run), strict=False)
        # A survivor that waits for the victim's part of a save is ended by its watchdog.
        assert ending.status == -signal.SIGKILL or "has died" in ending.output, ending
        within_saves += any(run.glob("checkpoints/.*.partial"))
    assert within_saves and 0 < max(list_checkpoints(run)) < 64
    run_program(out, "--run-dir", run, strict=False)

    assert numbers(run) == numbers(out / "run")
    assert [step for step, *_ in numbers(run)] == list(range(1, 65))
    weights = toy.read_checkpoint(out / "run")
    torch.testing.assert_close(toy.read_checkpoint(run), weights, rtol=0, atol=0)


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, capsys):
    out, sent = toy.write_program(tmp_path, dp=2), ["SIGTERM", "SIGINT", "SIGUSR1"]

    @before_updates
    def signalled(step, _):
        if step <= len(sent) and rank() == step % 2:
            signal.raise_signal(signal.Signals[sent[step - 1]])

    for step, name in enumerate(sent, start=1):
        run_program(out, around=signalled)
        assert f"Stopped by {name} at step {step} of 4" in capsys.readouterr().out
        assert max(list_checkpoints(out / "run")) == step


def test_a_rank_that_cannot_notice_a_death_is_ended(tmp_path):
    """As over NCCL, where a collective waits for a dead peer without end."""

    @before_updates
    def one_dies(step, _):
        if step == 2:
            die() if rank() else time.sleep(600)

    ending = failure(toy.write_program(tmp_path, dp=2), around=one_dies, strict=False)
    assert "error: rank 0 stops in step 2: rank 1 has died" in ending.output


def test_a_hang_is_reported_with_each_ranks_instruction_and_model_line(split_gpt, tmp_path):
    calls = []

    def stuck(function, *args, **kwargs):
        calls.append(function)
        if rank() == 1 and len(calls) == 8:  # two layers and two micro-batches in each step
            time.sleep(600)
        return function(*args, **kwargs)

    def around(train):
        patch("runtime.attention", "forward", stuck)
        train()

    flags = "--run-dir", tmp_path, "faults.hang_minutes=0.05"
    ending = failure(split_gpt, *flags, around=around, strict=False)
    assert ending.status == 1
    places = [("dist.all_reduce(", "proj(mixed)"), ("attention.forward(", "attention(q, k, v")]
    for index, (operator, model_line) in enumerate(places):
        report = (tmp_path / f"hang/rank-{index}.txt").read_text().partition("\n\n")[0]
        assert report in ending.output
        heading, *rest = report.splitlines()
        lines = {line[:14].strip(): line[15:] for line in rest}
        assert f"hangs in step 2; rank {index} (tp={index}, pid" in heading
        assert "stages/stage_0.py" in lines["instruction"]
        assert "blocks.layer_forward(" in lines["instruction"]
        assert operator in lines["operator"]
        assert lines["model line"].startswith("gpt.sw:") and model_line in lines["model line"]
        assert lines["for"] == "call blocks.1, micro-batch 1"
    assert "did not answer" not in ending.output


def test_the_flight_recorder_names_the_collective_that_the_host_has_left_behind(tmp_path):
    """gloo's recorder is the same code as NCCL's."""
    blocks = tmp_path / "blocks.py"
    blocks.write_text(
        "def forward(dist, x):\n"
        "    # net.py:7  y = first(x)\n"
        "    dist.all_reduce(x)\n"
        "    # net.py:8  z = second(y)\n"
        "    return dist.all_reduce(x, async_op=True)\n"
    )

    def main():
        names = runpy.run_path(str(blocks))
        store = rendezvous.join(torch.device("cpu"), 1).store
        if rank() == 1:
            dist.all_reduce(torch.zeros(1))
            return store.get("read")
        names["forward"](dist, torch.zeros(1))
        time.sleep(0.2)
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        store.set("read", "")
        return describe_unfinished(tmp_path, entries)

    heading, operator, model_line = run_ranks(2, main, strict=False)[0]
    assert "all_reduce" in heading and "blocks.py:5" in operator
    assert model_line.endswith("net.py:8  z = second(y)")


def test_a_restart_reads_none_of_its_forerunners_keys():
    def main():
        store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=60)))
        store.add("shardwright/tickets", 1)  # of a rank that died before it was answered
        seen = []
        for start in range(2):
            time.sleep(0.2 * (rank() == start))  # either may be the late one
            meeting = rendezvous.join(torch.device("cpu"), 1)
            seen.append((meeting.is_restart, meeting.store.check(["left behind"])))
            dist.barrier()
            meeting.store.set("left behind", "")
            dist.barrier()
            dist.destroy_process_group()
        return seen

    assert run_ranks(2, main, strict=False) == [[(False, False), (True, False)]] * 2
