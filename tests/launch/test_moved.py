"""A program on another machine: its folder, its data and its weights are all somewhere else."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from shardwright.compiler.export import export
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import RankFailure, run_program

SNAPSHOT = "models--org--tiny/snapshots/0123abc"


def test_trains_resumes_and_exports_with_the_paths_given_again(family, tmp_path, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "là bas, l'été"
    shutil.copytree(family("llama").folder / "hf", here / "hub" / SNAPSHOT)
    case = replace(family("llama"), folder=here, model={"hf": str(here / "hub" / SNAPSHOT)})
    compiled = case.compile(here / "out")
    for script in (here / "out" / "launch").iterdir():
        assert str(here) not in script.read_text()
    here.rename(there)
    out, run = there / "out", there / "my run"
    flags = ["--run-dir", str(run), f"data.path={there}/tokens.bin", "--stop-after"]

    with pytest.raises(RankFailure, match=r"model\.weights=PATH"):
        run_program(out, *flags, "1")
    run_program(out, *flags, "1", f"model.weights={there}/hub/{SNAPSHOT}")
    given = read_outcome(there, run.name).losses
    shutil.rmtree(run)
    monkeypatch.setenv("HF_HOME", str(there))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    run_program(out, *flags, "1")
    assert read_outcome(there, run.name).losses == given

    # A run that has a checkpoint needs no starting weights, and an export no program.
    shutil.rmtree(there / "hub")
    data = (there / "tokens.bin").rename(tmp_path / "renamed.bin")
    run = run.rename(tmp_path / "run")
    run_program(out, "--run-dir", str(run), f"data.path={data}")
    outcome = read_outcome(tmp_path)
    assert_same(outcome, case.reference(compiled.config), case.module)
    shutil.rmtree(there)
    export(run, tmp_path / "export")
    assert (tmp_path / "export" / "config.json").is_file()
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), outcome.weights)
