"""A changed byte is named, wherever it is, before anything is loaded."""

import json
import os
import shutil

import pytest

from shardwright.backends.runtime.checkpoint import DamagedCheckpoint, find_checkpoint
from shardwright.backends.runtime.errors import UsageError
from tests.checkpoints.support import ADAMW, flip, runtime, stored, wrap
from tests.released import RELEASE
from tests.runtime import toy
from tests.runtime.test_run import refusal, saved
from tests.support.ranks import run_program


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = toy.write_program(tmp_path_factory.mktemp("trained"), dp=2)
    run_program(out, "checkpoint.every=1", "--stop-after", 3)
    return out


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


def test_a_flipped_bit_in_any_file_or_a_missing_file_is_noticed(run):
    files = list((run / "checkpoints/step-3").iterdir())
    assert len(files) == 7
    for file in files:
        content = file.read_bytes()
        for position in (0, len(content) // 3, len(content) // 2, -1):
            flip(file, position)
            with pytest.raises(DamagedCheckpoint):
                stored(run, 3)
            file.write_bytes(content)
        file.unlink()
        with pytest.raises(DamagedCheckpoint, match=file.name):
            stored(run, 3)
        file.write_bytes(content)
    assert stored(run, 3)


def test_ranks_divide_the_checking_and_pass_over_damage_together(trained, run, capsys):
    def count_checks(train):
        checked = []

        def is_intact(original, folder, span, checksums):
            if folder.name == "step-1" and span.file.endswith(".distcp"):
                checked.append(tuple(span))
            return original(folder, span, checksums)

        wrap(runtime("checkpoint.reader"), "is_intact", is_intact)
        train()
        return checked

    flip(run / "checkpoints/step-3/__1_0.distcp", -700)
    flip(run / "checkpoints/step-2/__0_0.distcp", 700)
    first, second = run_program(trained, "--run-dir", run, around=count_checks)
    printed = capsys.readouterr().out
    for step, file in ((3, "__1_0.distcp"), (2, "__0_0.distcp")):
        assert printed.count(f"checkpoint step-{step} is damaged: `") == 1
        assert f"in `{file}` does not match its checksum" in printed
    assert saved(run) == ["step-1", "step-2.damaged", "step-3.damaged", "step-4"]
    toy.assert_matches(run, toy.train_plainly(ADAMW))

    rows = json.loads((run / "checkpoints/step-1/checksums.json").read_bytes())["crc32"]
    assert sorted(first + second) == sorted(tuple(r[:3]) for r in rows if ".distcp" in r[0])
    assert abs(len(first) - len(second)) <= 1


def test_naming_a_damaged_checkpoint_is_an_error(trained, run):
    flip(run / "checkpoints/step-2/__1_0.distcp", 700)
    message = refusal(trained, "--run-dir", run, f"checkpoint.load={run}/checkpoints/step-2")
    assert "step-2 is damaged" in message
    assert saved(run) == ["step-1", "step-2", "step-3"]


def test_a_newer_format_is_refused_and_not_passed_over(run):
    record = run / "checkpoints/step-3/checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_bytes()) | {"version": 4}))
    with pytest.raises(UsageError, match="has format 4"):
        find_checkpoint(run)


def test_a_changed_value_in_a_released_checkpoint_is_noticed(tmp_path):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    value = stored(run)["mix.weight"][0, :2].numpy().tobytes()
    [file] = (f for f in run.glob("checkpoints/*/*.distcp") if value in f.read_bytes())
    flip(file, file.read_bytes().index(value))
    with pytest.raises(DamagedCheckpoint, match=r"`mix\.weight` in"):
        stored(run)


def test_ranks_that_do_not_share_the_run_folder_are_told_at_the_start(trained, tmp_path):
    def on_two_machines(train):
        runtime("checkpoint.save").VISIBLE_WITHIN = 0
        (own := tmp_path / os.environ["RANK"]).mkdir()
        os.chdir(own)
        train()

    message = refusal(trained, "--run-dir", "run", around=on_two_machines)
    assert "rank 1 does not see what rank 0 writes" in message
