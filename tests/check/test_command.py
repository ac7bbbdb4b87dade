"""The command: a real launch, exit statuses and refusals."""

import functools
import shutil
import subprocess
import sys

import pytest

from shardwright.compiler import UserError, compile_program
from shardwright.compiler.check import resources, steps
from shardwright.compiler.cli import main
from tests.check.conftest import Forked

NET = """
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(256, 8), nn.Dropout(0.5), nn.Linear(8, 256))
"""


@pytest.fixture
def own(tmp_path, out):
    """A program whose module lies beside its config."""
    (tmp_path / "mine.py").write_text(NET)
    config = "model: {module: {_target_: mine.Net}}\ntrain: {seq_len: 8}\nparallel: {dp: 2}\n"
    (tmp_path / "model.yaml").write_text(config)
    compile_program(tmp_path / "model.yaml", [f"out={out}"])
    return out


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_real_launch_agrees_and_touches_nothing(own, tmp_path):
    (own / "run").mkdir()
    (own / "run" / "STOP").touch()
    before = snapshot(tmp_path)
    command = [sys.executable, "-m", "shardwright.compiler.cli", "check", ".", "--steps", "2"]
    done = subprocess.run(command, cwd=own, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "step 2 " in done.stdout
    assert done.stdout.endswith("The program agrees with the plain model.\n")
    assert snapshot(tmp_path) == before


def test_a_fault_has_status_1(own, edited, checked, monkeypatch, capsys):
    monkeypatch.setattr(steps, "check", functools.partial(steps.check, launcher=Forked))
    out = edited(own, "blocks.py", 'dw["bias"] +=', 'dw["bias"] -=')
    assert main(["check", str(out), "--device", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "2.bias, step 1  <- too large" in printed.out
    assert printed.err.startswith("\nerror: the gradient of `2.bias`")


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "no compiled program"), (["--steps=0"], "1 or more"), (["--timeout=nan"], "above 0")],
)
def test_wrong_input_has_status_2(tmp_path, capsys, flags, message):
    assert main(["check", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def never(*_):
    raise AssertionError("the ranks were started")


def test_a_model_too_large_is_refused_before_anything_starts(out, monkeypatch):
    sizes = ["model.args.hidden=8192", "model.args.layers=2", f"out={out}"]
    compile_program("demo", sizes)
    monkeypatch.setattr(resources, "available_memory", lambda: 16e9)
    with pytest.raises(UserError, match=r"this machine has 16\.0 GB free(.|\n)*smaller config"):
        steps.check(out, device="cpu", launcher=never)


def test_other_randomness_is_refused_with_its_line(out):
    model = {"module": {"_target_": "tests.check.nets.Noisy"}}
    compile_program({"model": model, "train": {"seq_len": 8}}, [f"out={out}"])
    with pytest.raises(UserError, match=r"random numbers(.|\n)*torch\.randn_like\(x\)"):
        steps.check(out, launcher=never)


def test_a_folder_that_no_longer_fits_is_refused(own, tmp_path, checked):
    (tmp_path / "mine.py").write_text(NET.replace("8", "12"))
    with pytest.raises(UserError, match="has changed since the program was compiled"):
        checked(own)
    (tmp_path / "mine.py").write_text(NET)
    shutil.rmtree(own / "data")
    with pytest.raises(UserError, match=r"tokens-0\.bin"):
        checked(own)
    (own / "ir" / "02-fold.ir").write_text("graph {")
    with pytest.raises(UserError, match=r"ir/"):
        checked(own)
