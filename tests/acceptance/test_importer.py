"""An imported config gives the rates and the losses that DeepSpeed itself gives, on two ranks."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers import GPT2Config

from bench.measure import environment
from shardwright.compiler import compile_program
from shardwright.compiler.cli import main
from tests.support.oracle import LOSS, VOCAB, hugging_face_case
from tests.support.ranks import run_program

PYTHON = os.environ.get("PEERS_PYTHON")
STEPS = 12

pytestmark = pytest.mark.skipif(not PYTHON, reason="PEERS_PYTHON names no Python with DeepSpeed")


def config(optimizer, scheduler, schedule, options=(), **keys):
    """The decay is large, so that sparing biases and norms would show."""
    return {
        "optimizer": {
            "type": optimizer,
            "params": {"lr": 0.01, "weight_decay": 0.5, "torch_adam": True, **dict(options)},
        },
        "scheduler": {"type": scheduler, "params": {"warmup_num_steps": 4, **schedule}},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        **keys,
    }


CONFIGS = {
    "log": config("Adam", "WarmupLR", {"warmup_min_lr": 0.002}, gradient_clipping=0.3),
    "decay": config(
        "AdamW",
        "WarmupDecayLR",
        {"total_num_steps": 9, "warmup_max_lr": 0.02, "warmup_min_lr": 0.001},
        zero_optimization={"stage": 1},
    ),
    "linear-decay": config(
        "Adam",
        "WarmupDecayLR",
        {"total_num_steps": 20, "warmup_type": "linear"},
        {"adam_w_mode": False},
        gradient_clipping=0,
    ),
    "cosine": config(
        "AdamW", "WarmupCosineLR", {"total_num_steps": 9}, zero_optimization={"stage": 3}
    ),
    "linear-cosine": config(
        "AdamW",
        "WarmupCosineLR",
        {
            "total_num_steps": 10,
            "warmup_type": "linear",
            "warmup_min_ratio": 0.3,
            "cos_min_ratio": 0.1,
        },
        {"torch_adam": False},
        zero_optimization={"stage": 2, "cpu_offload": True},
    ),
}
for each in CONFIGS.values():
    if "zero_optimization" in each:  # Or DeepSpeed allocates 2 GB for each bucket.
        each["zero_optimization"] |= {"reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A model, its data, and what DeepSpeed made of each config."""
    folder = tmp_path_factory.mktemp("deepspeed")
    sizes = {"vocab_size": VOCAB, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    case = hugging_face_case(folder, model, steps=STEPS)
    for name, keys in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(keys))
    command = [
        *(PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(Path(__file__).with_name("deepspeed_peer.py"), folder, case.seq_len, STEPS),
        *folder.glob("*.json"),
    ]
    subprocess.run(list(map(str, command)), env=environment(Path(PYTHON)), check=True, timeout=900)
    return case


@pytest.mark.parametrize("name", CONFIGS)
def test_rates_and_losses_are_deepspeeds(case, name, out):
    source, imported = case.folder / f"{name}.json", case.folder / f"{name}.yaml"
    assert main(["import", str(source), "--out", str(imported)]) == 0
    data = [f"data.path={case.folder / 'tokens.bin'}", "data.shuffle=false"]
    run = [f"train.steps={STEPS}", f"train.seq_len={case.seq_len}", "parallel.dp=2", f"out={out}"]
    compile_program(imported, [f"model.hf={case.folder / 'hf'}", *data, *run])
    run_program(out)
    ours = [json.loads(line) for line in (out / "run" / "metrics.jsonl").read_text().splitlines()]
    theirs = json.loads(source.with_suffix(".metrics").read_text())
    for key, tolerance in (("lr", 1e-12), ("loss", LOSS)):
        expected = [step[key] for step in theirs]
        assert [step[key] for step in ours] == pytest.approx(expected, rel=tolerance)
