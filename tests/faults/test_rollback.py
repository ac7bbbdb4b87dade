"""A loss that goes wrong. The toy's batch `n` is samples `12 * n` up to `12 * n + 12`."""

import json
import math
import random

import pytest
import torch

from shardwright.backends.runtime.checkpoint import list_checkpoints
from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.faults.journal import read_journal
from shardwright.backends.runtime.faults.spikes import Spikes
from shardwright.compiler.config.schema import FaultsConfig
from tests.faults.support import before_updates, failure, numbers, patch, rank
from tests.runtime import toy
from tests.support.ranks import run_program

ROLLING = ["faults.on_spike=rollback", "train.on_nonfinite=rollback", "faults.rollback_margin=1"]
ROLLING += ["faults.spike_window=5", "faults.spike_steps=2", "train.steps=12", "checkpoint.keep=9"]


def with_batches(factors={}, avoided=(), dies_in_rollback=False):  # noqa: B006 (never changed)
    """Multiplies the loss of some batches, or leaves some out. Returns the batches taken."""
    taken = []

    def batch(read, loader, step):
        while loader.position // toy.GLOBAL_BATCH in avoided:
            loader.position += toy.GLOBAL_BATCH
        taken.append(loader.position // toy.GLOBAL_BATCH)
        return read(loader, step)

    def step(update, optimizer, loss):
        return update(optimizer, loss * factors.get(taken[-1], 1))

    def around(train):
        patch("runtime.data", "Loader.batch", batch)
        patch("runtime.optimizer", "Optimizer.step", step)
        if dies_in_rollback:
            patch("runtime.checkpoint.keeper", "Checkpoints.roll_back", lambda *_: 1 / 0)
        train()
        return taken

    return around


def assert_as_without(avoided, out, run):
    """The run must equal one that never saw those batches."""
    clean = out / "clean"
    run_program(out, "train.steps=12", "--run-dir", clean, around=with_batches(avoided=avoided))
    assert numbers(run) == numbers(clean)
    expected = toy.read_checkpoint(clean)
    torch.testing.assert_close(toy.read_checkpoint(run), expected, rtol=0, atol=0)


def test_a_spike_and_a_nan_roll_back_and_their_batches_are_skipped(tmp_path, capsys):
    out, run = toy.write_program(tmp_path, dp=2, zero=1), tmp_path / "run"
    harmful = with_batches({6: 50, 7: 50, 12: math.nan})
    taken, _ = run_program(out, *ROLLING, "checkpoint.every=4", around=harmful)
    assert taken == [*range(8), 4, *range(8, 13), *range(13, 17)]
    printed = capsys.readouterr().out
    assert "Rolled back to step 4; the batches of steps 6 to 8 will be skipped" in printed
    undone = (run / "rolled-back.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in undone] == [5, 6, 7, 9]
    assert_as_without({5, 6, 7, 11, 12}, out, run)


def test_a_rollback_that_was_cut_off_is_finished_by_the_restart(tmp_path):
    out, run = toy.write_program(tmp_path), tmp_path / "run"
    flags = *ROLLING, "checkpoint.every=1", "faults.rollback_margin=3"
    failure(out, *flags, around=with_batches({6: math.inf}, dies_in_rollback=True))
    assert max(list_checkpoints(run)) > 3
    assert run_program(out, *flags, "--stop-after", 3, around=with_batches()) == [[]]
    assert run_program(out, *flags, around=with_batches()) == [list(range(7, 16))]
    assert_as_without({3, 4, 5, 6}, out, run)


def test_rollbacks_that_do_not_help_end_the_run_and_the_count_survives(tmp_path):
    out, hopeless = toy.write_program(tmp_path), dict.fromkeys(range(2, 99), math.nan)
    for _ in range(2):
        ending = failure(out, *ROLLING, "faults.max_rollbacks=2", around=with_batches(hopeless))
        assert ending.status == 1 and "after 2 rollbacks near this step" in ending.output
        assert len(read_journal(out / "run/rollbacks.json")) == 2


def test_the_flag_rolls_back_once(tmp_path):
    out, run = toy.write_program(tmp_path), tmp_path / "run"
    run_program(out, "train.steps=12", "checkpoint.every=2", "--stop-after", 6)
    before = numbers(run)
    for step, words in [(1, "no checkpoint at or before step 1"), (7, "only reached step 6")]:
        ending = failure(out, "--roll-back-to", step)
        assert ending.status == 2 and words in ending.output
    assert numbers(run) == before

    flags = "train.steps=12", "checkpoint.keep=9", "--roll-back-to", 3
    assert run_program(out, *flags, "--stop-after", 5, around=with_batches()) == [[2, 6, 7]]
    assert run_program(out, *flags, around=with_batches()) == [list(range(8, 15))]
    assert_as_without({3, 4, 5}, out, run)

    flags = "train.steps=12", "--roll-back-to", 9, "--skip-batches", 10**9
    assert run_program(out, *flags, "--stop-after", 10, around=with_batches())[0][-1] == 10**9 + 12


def test_a_nan_that_one_tensor_rank_alone_has_reaches_no_weight(split_gpt, tmp_path):
    """The other rank counts the end of a replicated gradient in the norm."""

    @before_updates
    def poisoned(step, optimizer):
        if step == 2 and rank() == 0:
            [share] = [s for s in optimizer._model.shares if s.name == "norm.weight"]
            with share.grads.open("rw") as grads:
                grads[-1] = math.nan

    flags = "--run-dir", tmp_path, "checkpoint.every=1", "--stop-after", 2
    run_program(split_gpt, *flags, around=poisoned)
    before, after = (toy.read_checkpoint(tmp_path, step) for step in (1, 2))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_noise_and_a_lone_outlier_are_no_spike_and_the_history_is_json():
    dice, record, found = random.Random(0), {}, []
    for step in range(2000):
        loss = 2 + 8 / (1 + step / 30) + dice.gauss(0, 0.05)
        loss += 3 * (step == 500) + (1500 <= step < 1503)
        if Spikes(vars(FaultsConfig()), record).judge(loss):
            found.append(step)
        record = json.loads(json.dumps(record))
    assert found == [1502]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "rollbacks": [{}]}'])
def test_a_journal_that_cannot_be_read_is_named(tmp_path, text):
    (tmp_path / "rollbacks.json").write_text(text)
    with pytest.raises(UsageError, match=r"(?s)(damaged|has format 2).*rollbacks\.json"):
        read_journal(tmp_path / "rollbacks.json")


def test_loading_an_abandoned_checkpoint_undoes_the_rollback(tmp_path):
    out, run = toy.write_program(tmp_path), tmp_path / "run"
    run_program(out, "checkpoint.every=2")
    run_program(out, "--roll-back-to", 2)
    load = f"checkpoint.load={run / 'checkpoints/step-4.abandoned'}"
    assert run_program(out, load, "train.steps=6", around=with_batches()) == [[4, 5]]


def test_a_rollback_across_another_batch_size_is_refused(tmp_path):
    out, settings = toy.write_program(tmp_path), toy.make_settings()
    run_program(out, "checkpoint.every=2")
    settings["train"]["global_batch"] //= 2
    (out / "settings.json").write_text(json.dumps(settings))
    ending = failure(out, "--allow-data-change", "--roll-back-to", 2)
    assert ending.status == 2 and "train.global_batch=12, not 6" in ending.output


def test_a_high_loss_delays_a_save_and_loses_no_milestone(tmp_path):
    out, run = toy.write_program(tmp_path), tmp_path / "run"
    saving = "checkpoint.every=6", "checkpoint.keep_every=9"
    run_program(out, *ROLLING, *saving, around=with_batches({5: 50, 8: 50}))
    assert list(list_checkpoints(run)) == [0, 7, 9, 12]

    metrics = run / "metrics.jsonl"
    metrics.write_text("\n" + metrics.read_text())
    run_program(out, "train.steps=13", "checkpoint.keep=1")  # with no keep_every
    assert list(list_checkpoints(run)) == [0, 9, 13]
    assert len(metrics.read_text().split("\n{")) == 1 + 13
