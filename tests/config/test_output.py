import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from shardwright.compiler.output import RECORD, check_output, write_output
from shardwright.ir.diagnostics import UserError

OLD = {"train.py": "old", "blocks.py": "old", "stages/first.py": "old", "gone/a.py": "old"}
NEW = {"train.py": "new", "blocks.py": "new", "stages/first.py": "new", "added/b.py": "new"}
USERS = {"run/metrics.jsonl": "1", "stages/notes.txt": "mine"}


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file())
    found = {path.relative_to(out).as_posix(): path.read_text() for path in files}
    return {name: text for name, text in found.items() if not name.startswith(".shardwright/")}


@pytest.fixture
def out(write):
    write_output(Path("out"), OLD, force=False)
    for name, text in USERS.items():
        write(f"out/{name}", text)
    return Path("out")


def test_text_bytes_and_files_are_written(write):
    source = write("source.txt", "c")
    Path("empty").mkdir()
    write_output(Path("empty"), {"a": "é", "x/b": b"b", "c": source}, force=False)
    assert contents(Path("empty")) == {"a": "é", "x/b": "b", "c": "c"}
    assert source.exists()


def test_a_program_replaces_the_last_and_nothing_else(out, write):
    write("out/gone/__pycache__/a.pyc")
    write("out/__pycache__/blocks.pyc")
    (out / "blocks.py").unlink()
    with (out / "run/metrics.jsonl").open("a") as running_job:
        write_output(out, NEW, force=False)
        running_job.write("2")
    assert contents(out) == NEW | USERS | {"run/metrics.jsonl": "12"}
    assert not (out / "gone").exists()
    write_output(Path("fresh"), NEW, force=False)
    assert (out / RECORD).read_bytes() == (Path("fresh") / RECORD).read_bytes()


def test_edits_are_listed_and_nothing_changes(out, write):
    write("out/blocks.py", "edited")
    write("out/gone/a.py", "edited")
    write("out/added/b.py", "mine")
    before = contents(out)
    with pytest.raises(UserError, match=r"blocks\.py"):
        check_output(out, False)
    with pytest.raises(UserError) as caught:
        write_output(out, NEW, force=False)
    assert str(caught.value) == (
        "error: compiling would overwrite your changes in out\n"
        " --> out\n"
        "  = note: you edited or added\n"
        "          added/b.py\n"
        "          blocks.py\n"
        "          gone/a.py\n"
        "  = help: add --force to replace them and keep a copy, or choose another `out`"
    )
    assert contents(out) == before


def test_force_keeps_a_copy_of_every_edit(out, write, caplog):
    for text in ("first", "second"):
        write("out/blocks.py", text)
        check_output(out, True)
        write_output(out, NEW, force=True)
    copies = {"backup-1/blocks.py": "first", "backup-2/blocks.py": "second"}
    assert contents(out) == NEW | USERS | copies
    assert "out/backup-2" in caplog.text


def test_a_link_is_never_written_through(out):
    shutil.move(out / "stages", "elsewhere")
    (out / "stages").symlink_to(Path("elsewhere").absolute())
    with pytest.raises(UserError, match="stages"):
        write_output(out, NEW, force=False)
    write_output(out, NEW, force=True)
    assert contents(Path("elsewhere")) == {"first.py": "old", "notes.txt": "mine"}
    assert (out / "stages/first.py").read_text() == "new"


@pytest.mark.parametrize("force", [False, True])
def test_someone_elses_folder_is_refused(write, force):
    write("project/train.py", "mine")
    with pytest.raises(UserError, match="`compile` did not write it"):
        write_output(Path("project"), NEW, force=force)
    assert os.listdir("project") == ["train.py"]
    with pytest.raises(UserError, match="is not a folder"):
        check_output(Path("project/train.py/out"), force)


def test_a_sweeps_programs_do_not_make_their_folder_foreign():
    write_output(Path("out/seed=1"), OLD, force=False)
    write_output(Path("out"), NEW, force=False)
    assert contents(Path("out/seed=1")) == OLD


def test_a_record_that_cannot_be_trusted(out):
    (out / RECORD).write_text(json.dumps({"version": 2}))
    with pytest.raises(UserError, match="a newer Shardwright"):
        write_output(out, NEW, force=True)
    (out / RECORD).write_text("{")
    with pytest.raises(UserError, match="damaged"):
        write_output(out, NEW, force=False)
    write_output(out, NEW, force=True)
    assert (out / "backup-1/train.py").read_text() == "old"


def fail_at_rename(patch, number, failure):
    calls, rename = itertools.count(), Path.rename

    def failing(source, target):
        if next(calls) == number:
            failure()
        return rename(source, target)

    patch.setattr(Path, "rename", failing)


@pytest.mark.parametrize("number", range(len(OLD) + len(NEW)))
def test_a_failure_at_any_point_brings_back_the_old_program(out, write, monkeypatch, number):
    def disk_full():
        raise OSError(errno.ENOSPC, "No space left on device")

    write("out/blocks.py", "edited")
    before, listing = contents(out), sorted(os.listdir(out))
    fail_at_rename(monkeypatch, number, disk_full)
    with pytest.raises(UserError, match="No space left"):
        write_output(out, NEW, force=True)
    assert (contents(out), sorted(os.listdir(out))) == (before, listing)


@pytest.mark.parametrize("number", range(len(OLD) + len(NEW)))
def test_a_kill_at_any_point_leaves_no_mix_that_starts(out, monkeypatch, number):
    if (child := os.fork()) == 0:
        try:
            fail_at_rename(monkeypatch, number, lambda: os._exit(9))
            write_output(out, NEW, force=False)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    left = contents(out)
    assert left == OLD | USERS or "train.py" not in left
    assert USERS.items() <= left.items()
    write_output(out, NEW, force=False)
    assert contents(out) == NEW | USERS
