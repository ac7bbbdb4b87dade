"""What a run starts from, what it keeps, and going back."""

import shutil

import pytest

from tests.checkpoints.support import (
    assert_identical,
    flip,
    record,
    runtime,
    stored,
    wrap_after_step,
)
from tests.runtime import toy
from tests.runtime.test_run import refusal, saved
from tests.support.ranks import run_program


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Its run has steps 2, 3 and 4."""
    out = toy.write_program(tmp_path_factory.mktemp("trained"))
    run_program(out, "checkpoint.every=1")
    return out


def test_load_branches_off_once_however_often_the_command_is_repeated(out, tmp_path, capsys):
    source, run = shutil.copytree(out / "run", tmp_path / "source"), tmp_path / "run"
    command = ["--run-dir", run, f"checkpoint.load={source}/checkpoints/step-2"]
    run_program(out, *command, "--stop-after", 3)
    shutil.rmtree(source)
    run_program(out, *command)
    assert f"Resuming from {run}/checkpoints/step-3" in capsys.readouterr().out
    assert_identical(stored(run), stored(out / "run"))

    for key in ("load", "init_from"):
        message = refusal(out, "--run-dir", run, f"checkpoint.{key}={out}")
        assert f"checkpoints that do not come from checkpoint.{key}" in message
    assert saved(run) == ["step-3", "step-4"]
    missing = f"checkpoint.load={run}/checkpoints/step-9"
    assert "saved steps are 3, 4" in refusal(out, "--run-dir", run, missing)


def test_load_goes_back_within_a_run_and_forward_again(out, tmp_path, capsys):
    run = shutil.copytree(out / "run", tmp_path / "run")
    back = ["checkpoint.keep=1", "optimizer.lr=0.01"]
    load = f"checkpoint.load={run}/checkpoints/step-2"
    run_program(out, "--run-dir", run, *back, load, "--stop-after", 3)
    assert saved(run) == ["step-3", "step-3.abandoned", "step-4.abandoned"]

    run = run.rename(tmp_path / "moved")
    run_program(out, "--run-dir", run, *back, f"checkpoint.load={run}/checkpoints/step-2")
    assert f"Resuming from {run}/checkpoints/step-3" in capsys.readouterr().out
    assert [line["lr"] for line in toy.read_metrics(run)] == [0.05, 0.05, 0.01, 0.01]

    run_program(out, "--run-dir", run, f"checkpoint.load={run}/checkpoints/step-3.abandoned")
    assert saved(run)[-3:] == ["step-4", "step-4.abandoned", "step-4.abandoned-2"]
    assert_identical(stored(run), stored(out / "run"))


def test_init_from_takes_the_weights_alone_and_only_once(out, tmp_path, capsys):
    run = tmp_path / "run"
    command = ["--run-dir", run, f"checkpoint.init_from={out}"]
    run_program(out, *command, "--stop-after", 0)
    assert_identical(toy.read_checkpoint(run), toy.read_checkpoint(out / "run"))
    assert not any(t.any() for name, t in stored(run).items() if name.startswith("optimizer/"))
    assert (record(run, 0)["updates"], record(run, 0)["data"]["position"]) == (0, 0)
    run_program(out, *command, "--stop-after", 1)
    assert f"Resuming from {run}/checkpoints/step-0" in capsys.readouterr().out


def test_milestones_and_the_best_step_outlast_pruning_and_restarts(out, tmp_path):
    losses = {1: 5.0, 2: 3.0, 3: 4.0, 4: float("nan"), 6: 3.5, 8: 2.0, 9: 2.5}

    def evaluated(train):
        runtime("checkpoint.keeper").check_checkpoint = lambda settings: None
        wrap_after_step(lambda after, keeper, _: after(keeper, losses.get(keeper._state.step)))
        train()

    run = tmp_path / "run"
    command = ["--run-dir", run, "train.steps=9", "checkpoint.keep=1", "checkpoint.keep_every=5"]
    command.append("checkpoint.keep_best=true")
    assert "needs evaluation losses" in refusal(out, *command)
    expected = {4: [2, 4], 7: [2, 5, 7], 9: [5, 8, 9]}
    for stop, steps in expected.items():
        run_program(out, *command, "--stop-after", stop, around=evaluated)
        assert saved(run) == [f"step-{step}" for step in steps]


def test_a_rollback_restores_everything_in_a_live_run(tmp_path):
    out, run = toy.write_program(tmp_path, dp=2, zero=1), tmp_path / "run"

    def roll_back_once(train):
        outcomes = []

        def after_step(original, keeper, loss):
            state = keeper._state
            state.extra.setdefault("seen", []).append(state.step)
            original(keeper, loss)
            if state.step == 3 and not outcomes:
                if keeper._mesh.rank == 0:
                    flip(run / "checkpoints/step-2/__1_0.distcp", 700)
                outcomes.extend([keeper.roll_back(0), state.step, keeper.roll_back(2)])
                outcomes.append(dict(state.extra, seen=list(state.extra["seen"])))

        wrap_after_step(after_step)
        train()
        return outcomes

    outcomes = run_program(out, "checkpoint.every=1", "checkpoint.keep=9", around=roll_back_once)
    assert [(*each[:3], each[3]["seen"]) for each in outcomes] == [(None, 3, 1, [1])] * 2
    assert {"step-2", "step-2.damaged", "step-3", "step-3.abandoned"} < set(saved(run))
    assert record(run, 4)["extra"]["seen"] == [1, 2, 3, 4]
    assert_identical(stored(run, 3), stored(abandoned_as_a_run(run, 3, tmp_path / "first")))


def abandoned_as_a_run(run, step, folder):
    shutil.copytree(run / f"checkpoints/step-{step}.abandoned", folder / f"checkpoints/step-{step}")
    return folder
