"""A run folder of a release opens with today's code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from shardwright.compiler import compile_program
from shardwright.compiler.export import export
from tests.released import RELEASE, WITH_FROZEN
from tests.support.oracle import GRAD_NORM, LOSS, UPDATE, overrides
from tests.support.ranks import run_program

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=[RELEASE, WITH_FROZEN], ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def run(release, tmp_path):
    return shutil.copytree(release / "run", tmp_path / "run")


def exported(run):
    export(run, run / "export")
    return load_file(run / "export" / "model.safetensors")


def released_weights(release, step):
    return load_file(release / "expected" / f"step-{step}.safetensors")


def column(folder, key):
    return [json.loads(line)[key] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_it_exports_the_same_weights(release, run):
    torch.testing.assert_close(exported(run), released_weights(release, 2), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["", "zero=3 optimizer=nvme params=cpu"])
def test_it_goes_on_as_the_unbroken_run_did(release, run, out, capsys, layout):
    compile_program(release / "config.yaml", [*overrides(out, layout), f"out={out}"])
    run_program(out, "--run-dir", run)
    assert "Resuming from" in capsys.readouterr().out

    tolerances = {"step": 0, "lr": 0, "total_tokens": 0, "loss": LOSS, "grad_norm": GRAD_NORM}
    for key, tolerance in tolerances.items():
        unbroken = column(release / "expected", key)
        assert column(run, key) == pytest.approx(unbroken, rel=tolerance, abs=0), key
    before, weights = released_weights(release, 2), exported(run)
    for name, expected in released_weights(release, 4).items():
        assert (weights[name] - expected).norm() <= UPDATE * (expected - before[name]).norm(), name
