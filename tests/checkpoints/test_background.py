"""Saves that go on beside training: when they show, what they hold, and how they fail."""

import errno
import json
import os
import resource
import signal
import threading
import time

import pytest

from shardwright.backends.runtime.checkpoint import list_checkpoints
from tests.checkpoints.support import (
    ADAMW,
    assert_identical,
    runtime,
    stored,
    wrap,
    wrap_after_step,
)
from tests.runtime import toy
from tests.runtime.test_run import saved
from tests.support.ranks import RankFailure, run_program


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.01)


def test_training_goes_on_while_a_save_is_held_up_and_the_save_shows_by_itself(tmp_path):
    out, run = toy.write_program(tmp_path, dp=2), tmp_path / "run"

    def slow_rank_1(train):
        go = threading.Event()

        def write_late(write, folder, rank, pieces):
            assert rank == 0 or go.wait(60)
            return write(folder, rank, pieces)

        def after_step(original, keeper, loss):
            if keeper._state.step == 3:
                assert set(saved(run)) <= {".frozen", ".step-2.partial"}
                keeper._mesh.max(0)
                go.set()
                wait_for(run / "checkpoints/step-2")  # with no call to the keeper on any rank
            original(keeper, loss)

        wrap(runtime("checkpoint.save"), "write_chunks", write_late)
        wrap_after_step(after_step)
        train()

    run_program(out, "checkpoint.every=2", around=slow_rank_1)
    toy.assert_matches(run, toy.train_plainly(ADAMW))
    run_program(out, "--run-dir", tmp_path / "blocking", "--stop-after", 2)
    assert_identical(stored(run, 2), stored(tmp_path / "blocking"))


@pytest.mark.parametrize("full_at", ["a rank's file", "the index"])
def test_a_full_disk_ends_the_run_and_spares_the_earlier_checkpoint(tmp_path, capsys, full_at):
    out, run = toy.write_program(tmp_path, dp=2), tmp_path / "run"

    def fill(train):
        def write_chunks(write, folder, rank, pieces):
            if rank == 1 and "step-2" in folder.name:
                resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
            return write(folder, rank, pieces)

        def write_checksums(write, folder, checksums):
            if "step-2" in folder.name:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            write(folder, checksums)

        failing = write_checksums if full_at == "the index" else write_chunks
        wrap(runtime("checkpoint.save"), failing.__name__, failing)
        with pytest.raises(SystemExit) as stop:
            train()
        return stop.value.code

    assert run_program(out, "checkpoint.every=1", "checkpoint.keep=1", around=fill) == [1, 1]
    assert capsys.readouterr().out.count("cannot write the checkpoint: File too large") == 1
    assert saved(run) == ["step-1"]
    run_program(out)
    toy.assert_matches(run, toy.train_plainly(ADAMW))


def killed_at_change(number):
    """Rank 0 dies just before its nth rename or deletion among the checkpoints."""

    def around(train):
        changes = iter(range(1, 1000))

        def change(original, path, *args, **options):
            is_ours = threading.current_thread().name == "checkpoint"
            if is_ours and os.environ["RANK"] == "0" and next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(path, *args, **options)

        for name in ("replace", "rename", "unlink", "rmdir"):
            wrap(os, name, change)
        train()

    return around


def assert_survives_kills(tmp_path, moments, dp=1):
    out, flags = toy.write_program(tmp_path, dp=dp), ["checkpoint.every=1", "checkpoint.keep=1"]
    run_program(out, *flags)
    for number in moments:
        run = tmp_path / f"killed-{number}"
        with pytest.raises(RankFailure):
            run_program(out, *flags, "--run-dir", run, around=killed_at_change(number))
        published = list_checkpoints(run)
        assert published or number <= 6 + dp  # which is the first save's rename
        assert all(stored(run, step) for step in published)
        run_program(out, *flags, "--run-dir", run)
        assert saved(run) == ["step-4"]
        assert_identical(stored(run), stored(out / "run"))


def test_a_kill_before_publishing_or_while_pruning_loses_no_checkpoint(tmp_path):
    assert_survives_kills(tmp_path, [14, 17])


def test_closing_after_a_crash_publishes_the_save_under_way(tmp_path):
    def crash(train):
        def after_step(original, keeper, loss):
            original(keeper, loss)
            keeper.close()
            raise ZeroDivisionError

        wrap_after_step(after_step)
        train()

    with pytest.raises(RankFailure, match="ZeroDivisionError"):
        run_program(toy.write_program(tmp_path), "checkpoint.every=1", around=crash)
    assert saved(tmp_path / "run") == ["step-1"]


def test_rank_0s_clock_decides_for_all(tmp_path):
    def wrong_clocks(train):
        def after_step(original, keeper, loss):
            if keeper._state.step == (2, 3)[keeper._mesh.rank]:
                keeper._saved_at -= 3600
            original(keeper, loss)

        wrap_after_step(after_step)
        train()

    out = toy.write_program(tmp_path, dp=2)
    run_program(out, "checkpoint.every_minutes=59", around=wrong_clocks)
    assert saved(out / "run") == ["step-2", "step-4"]


def snapshot_sizes(out, *flags):
    def measure(train):
        sizes = []

        def start(original, keeper):
            original(keeper)
            sizes.append(keeper._snapshot and keeper._snapshot.memory.nbytes)

        wrap(runtime("checkpoint.keeper").Checkpoints, "start", start)
        train()
        return sizes[0]

    return run_program(out, *flags, around=measure)


def test_a_copy_that_the_host_budget_did_not_plan_is_not_made(tmp_path, capsys):
    settings = toy.make_settings()
    settings["memory"]["host_budget"] = "1GB"
    out = toy.write_program(tmp_path, settings)
    assert snapshot_sizes(out, "checkpoint.every=2") == [None]
    assert "Training will wait for each save" in capsys.readouterr().out
    assert saved(out / "run") == ["step-2", "step-4"]

    settings["checkpoint"]["every"] = 3
    (out / "settings.json").write_text(json.dumps(settings))
    assert snapshot_sizes(out, "checkpoint.every=2") != [None]
    assert snapshot_sizes(out, "checkpoint.every=null") == [None]
