"""Stopping, saving and resuming, and what train.py says to bad input."""

import importlib
import json
import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from shardwright.backends.runtime import checkpoint
from shardwright.backends.runtime.checkpoint.checksums import write_checksums, write_summed
from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.lock import lock_run
from tests.runtime import toy
from tests.support.ranks import RankFailure, run_program

ADAMW = toy.decayed(torch.optim.AdamW, betas=(0.9, 0.95))


def refusal(out, *argv, status=2, **options):
    with pytest.raises(RankFailure) as failure:
        run_program(out, *argv, **options)
    assert failure.value.status == status, failure.value
    assert failure.value.output.count("error:") == 1
    return failure.value.output


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_a_second_job_cannot_enter_a_live_run(tmp_path):
    out = toy.write_program(tmp_path / "out", dp=2)
    run_program(out, "--stop-after", 1)
    before = (out / "run" / "metrics.jsonl").read_text()
    with lock_run(out / "run"):
        assert "another job is training in this run folder" in refusal(out)
    assert (out / "run" / "metrics.jsonl").read_text() == before
    run_program(out)


def test_a_run_moves_through_layouts(tmp_path):
    run = tmp_path / "run"
    layouts = [{"dp": 3, "zero": 3}, {"tp": 2, "pp": 2}, {"dp": 2, "tp": 2, "zero": 1}, {}]
    for step, parallel in enumerate(layouts, start=1):
        out = toy.write_program(tmp_path / str(step), **parallel)
        run_program(out, "--run-dir", run, "--stop-after", step)
    toy.assert_matches(run, toy.train_plainly(ADAMW))
    assert saved(run) == ["step-2", "step-3", "step-4"]

    table = {"embed.table": torch.empty(toy.VOCAB, toy.HIDDEN)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(table, checkpoint_id=run / "checkpoints/step-4")
    assert torch.equal(table["embed.table"], toy.read_checkpoint(run)["embed.table"])


def test_resuming_is_bitwise_equal_to_an_unbroken_run(tmp_path, capsys):
    settings = toy.make_settings(schedule="cosine", warmup_steps=3)
    out, broken = toy.write_program(tmp_path, settings), tmp_path / "broken"
    common = ["train.steps=7", "data.shuffle=true"]
    run_program(out, *common)
    run_program(out, *common, "--run-dir", broken, "--stop-after", 2)  # in the warm-up
    run_program(out, *common, "--run-dir", broken, "--stop-after", 4)  # in the second epoch
    with (broken / "metrics.jsonl").open("a") as file:  # as a killed run leaves it
        file.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')
    run_program(out, *common, "--run-dir", broken, "checkpoint.keep=1")

    def numbers(run):
        keys = ("step", "loss", "grad_norm", "lr", "tokens", "total_tokens")
        return [[line[key] for key in keys] for line in toy.read_metrics(run)]

    assert numbers(broken) == numbers(out / "run")
    expected = toy.read_checkpoint(out / "run")
    torch.testing.assert_close(toy.read_checkpoint(broken), expected, rtol=0, atol=0)
    assert saved(broken) == ["step-7"]
    printed = capsys.readouterr().out.rpartition("Resuming")[2]
    assert "checkpoint.keep: 3 -> 1" in printed
    assert f"loss {numbers(broken)[0][1]:.4f} -> {numbers(broken)[-1][1]:.4f}" in printed
    assert f"shardwright export {broken}" in printed


def test_the_stop_file_and_the_clock_stop_all_ranks(tmp_path):
    out, run = toy.write_program(tmp_path, dp=2), tmp_path / "run"
    (out / "model").mkdir()
    (out / "model/config.json").write_text("{}")
    run.mkdir()
    (run / "STOP").touch()
    run_program(out)
    assert saved(run) == ["step-1"]
    assert (run / "model/config.json").exists()
    run_program(out, "--stop-after-minutes", 0)
    assert saved(run) == ["step-1", "step-2"]
    run_program(out, "checkpoint.every=1")
    assert saved(run) == ["step-2", "step-3", "step-4"]


def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, capsys):
    out, run = toy.write_program(tmp_path), tmp_path / "run"
    run_program(out, "checkpoint.every=1", "--stop-after", 3)
    shard = next((run / "checkpoints/step-3").glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-1])
    (run / "checkpoints/.step-4.partial").mkdir()
    with pytest.raises(UsageError, match=r"step-3 is damaged: .* cut short"):
        toy.read_checkpoint(run, 3)
    with pytest.raises(UsageError, match="the saved steps are 1, 2, 3"):
        checkpoint.find_checkpoint(run, 9)

    run_program(out)
    assert "warning: checkpoint step-3 is damaged" in capsys.readouterr().out
    assert saved(run) == ["step-1", "step-2", "step-3.damaged", "step-4"]
    toy.assert_matches(run, toy.train_plainly(ADAMW))


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    out = toy.write_program(tmp_path)
    run_program(out, "--stop-after", 0)
    folder = out / "run/checkpoints/step-0"
    write_checksums(folder, write_summed(folder / ".metadata", pickle.dumps(Payload())))
    assert "open`, which is not allowed" in refusal(out)
    assert not (tmp_path / "touched").exists()


def test_other_data_needs_a_flag_and_another_model_is_refused(tmp_path, capsys):
    out = toy.write_program(tmp_path)
    toy.TOKENS.tofile(tmp_path / "moved.bin")
    toy.TOKENS[::-1].tofile(tmp_path / "other.bin")
    run_program(out, "--stop-after", 1)
    run_program(out, "--stop-after", 2, f"data.path={tmp_path}/moved.bin")
    assert "--allow-data-change" in refusal(out, f"data.path={tmp_path}/other.bin")

    settings = toy.make_settings(name="sgd", momentum=0.5)
    settings["train"]["global_batch"] = 4
    (out / "settings.json").write_text(json.dumps(settings))
    assert "train.global_batch=12, not 4" in refusal(out)
    run_program(out, "--allow-data-change")
    assert "7 optimizer moments were not saved" in capsys.readouterr().out
    reader = checkpoint.CheckpointReader(checkpoint.find_checkpoint(out / "run"))
    assert reader.record["data"]["position"] == 2 * 12 + 2 * 4

    layout = toy.make_layout()
    layout["parameters"] = toy.ENTRIES | {"unused": toy.ENTRIES["unused"] | {"shape": [4]}}
    (out / "layout.json").write_text(json.dumps(layout))
    assert "`unused` is [3] there and [4] here" in refusal(out)
    assert len(toy.read_metrics(out / "run")) == 4


def test_a_non_finite_step_is_skipped_or_stops_the_run(tmp_path):
    def poison_step_2(train):
        optimizer = importlib.import_module("runtime.optimizer").Optimizer
        step = optimizer.step
        optimizer.step = lambda self, loss: step(self, loss * (math.nan if self.steps == 1 else 1))
        train()

    out, run = toy.write_program(tmp_path, dp=2), tmp_path / "run"
    message = refusal(out, "train.on_nonfinite=stop", status=1, around=poison_step_2)
    assert "step 2 has loss nan" in message
    assert saved(run) == ["step-1"]

    run_program(out, "--stop-after", 2, around=poison_step_2)
    line = toy.read_metrics(run)[1]
    assert (line["loss"], line["skipped"]) == (None, True)
    torch.testing.assert_close(
        toy.read_checkpoint(run), toy.read_checkpoint(run, 1), rtol=0, atol=0
    )


def test_a_bad_token_that_one_rank_meets_ends_all_ranks(tmp_path):
    def never_scan(train):
        importlib.import_module("runtime.data.tokens").SCAN_LIMIT = 0
        train()

    out = toy.write_program(tmp_path, dp=2)
    np.where(np.arange(200) == 87, 99, toy.TOKENS).astype("<u2").tofile(out / "tokens.bin")
    assert "token 99 at position 87" in refusal(out)
    assert not (out / "run").exists()
    assert "token 99 at position 87" in refusal(out, around=never_scan)
    assert saved(out / "run") == ["step-1"]


def test_the_wrong_number_of_ranks(tmp_path):
    out = toy.write_program(tmp_path, dp=2, tp=2)
    (out / "manifest.json").write_text('{"world_size": 2}')
    assert refusal(out).replace(str(out), "OUT") == (
        "error: this program was compiled for 4 ranks, but was started with 2\n"
        " --> OUT/train.py\n"
        "  = note: its mesh is pp=1 x dp=2 x tp=2\n"
        "  = help: run `torchrun --nproc-per-node 4 OUT/train.py`, or compile again with "
        "parallel.dp, tp and pp that multiply to 2\n"
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu(tmp_path):
    assert "has no GPUs for 1 rank" in refusal(toy.write_program(tmp_path), "--device", "cuda")
