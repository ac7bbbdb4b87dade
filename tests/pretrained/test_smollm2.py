"""The example config on the real model and real text, through the real commands."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwright.compiler import compile_program
from tests.support.oracle import GRAD_NORM, LOSS, expand, read_outcome, train_plainly

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2.yaml"


def shardwright(*argv):
    subprocess.run([sys.executable, "-m", "shardwright.compiler.cli", *argv], check=True)


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.parametrize(
    "layout", ["dp=1 pp=1 zero=0 tp=3 recompute=none", "train.seed=0"], ids=["tp", "example"]
)
def test_follows_plain_pytorch_and_exports(tmp_path, references, layout):
    out, exported = tmp_path / "out", tmp_path / "export"
    overrides = expand([layout, "train.steps=5 data.shuffle=false"])
    config = compile_program(EXAMPLE, [*overrides, f"out={out}"]).config
    shardwright("run", out)
    shardwright("export", out / "run", exported)

    tokens = np.fromfile(out / "data" / "tokens-0.bin", np.uint16)
    if not references:
        start = AutoModelForCausalLM.from_pretrained(config.model.hf, dtype=torch.float32)
        references.update(start=start, plain=train_plainly(start, tokens, config))
    ours, plain = read_outcome(out), references["plain"]
    print(f"ours  {ours.losses}\nplain {plain.losses}")
    np.testing.assert_allclose(ours.losses, plain.losses, rtol=LOSS)
    np.testing.assert_allclose(ours.grad_norms, plain.grad_norms, rtol=GRAD_NORM)

    tuned, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    assert all(torch.equal(p, ours.weights[name]) for name, p in tuned.named_parameters())
    assert AutoTokenizer.from_pretrained(exported).chat_template
    seen = torch.from_numpy(tokens[:128].astype(np.int64))[None]
    with torch.no_grad():
        assert tuned(seen, labels=seen).loss < references["start"](seen, labels=seen).loss
