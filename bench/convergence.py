"""How far 16-bit losses stray from fp32's: ours, and the plain model's under `torch.autocast`.

All sides start from the same weights and see the same batches of the built-in text.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from shardwright.backends.runtime.data import Corpus, open_corpus
from shardwright.backends.runtime.schedule import learning_rate
from shardwright.compiler import compile_program
from shardwright.ir.strategy import DTYPES, Precision

VOCABULARY = 256
LR = 3e-4
"""At 1e-3 single batches magnify any rounding, and even autocast's fp16 is no nearer than bf16."""
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "use_cache": False}
_SIZES = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": {
        "n_positions": 64,
        "activation_function": "gelu_pytorch_tanh",
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
}
Curves = dict[str, Tensor]
"""The loss at each step, by "fp32", "ours bf16", "autocast bf16" and so on."""


def launch(out: Path) -> None:
    command = [sys.executable, str(out / "train.py"), "--device", "cpu"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env)


def train_all(
    folder: Path,
    family: str,
    precisions: Sequence[Precision],
    *,
    seed: int,
    steps: int,
    lr: float = LR,
    run: Callable[[Path], object] = launch,
) -> Curves:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_COMMON, **_SIZES, **MODELS[family])
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder / "model")
    conf = {
        "model": {"hf": str(folder / "model")},
        "data": {"shuffle": False},
        "train": {"steps": steps, "seq_len": 64, "micro_batch": 4, "grad_clip": 1.0},
        "optimizer": {"name": "adamw", "lr": lr, "warmup_steps": 10, "weight_decay": 0.0},
    }
    curves = {}
    for precision in precisions:
        out = folder / precision
        run(compile_program(conf, [f"train.precision={precision}", f"out={out}"]).out)
        metrics = (out / "run" / "metrics.jsonl").read_text().splitlines()
        curves[f"ours {precision}"] = torch.tensor([json.loads(line)["loss"] for line in metrics])
        curves[f"autocast {precision}"] = train_plainly(model, out, precision)
    return curves | {"fp32": train_plainly(model, out, "fp32")}


def train_plainly(model: nn.Module, out: Path, precision: Precision) -> Tensor:
    """With the data and settings of the program in `out`."""
    settings = json.loads((out / "settings.json").read_text())
    train, options = settings["train"], settings["optimizer"]
    corpus, size = open_corpus(out, settings, VOCABULARY), train["global_batch"]
    assert isinstance(corpus, Corpus)
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=options["betas"], eps=options["eps"], weight_decay=0, fused=True
    )
    scaler = torch.GradScaler("cpu", train["loss_scale"]["initial"], enabled=precision == "fp16")
    losses = []
    for step in range(train["steps"]):
        samples = [corpus.sample((step * size + row) % corpus.samples) for row in range(size)]
        batch = torch.from_numpy(np.stack(samples)).long()
        with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
            logits = model(batch[:, :-1]).logits
        loss = F.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), train["grad_clip"])
        optimizer.param_groups[0]["lr"] = learning_rate(step + 1, settings)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return torch.tensor(losses)


def distance(curves: Curves, side: str) -> float:
    """The mean, over the steps, of the absolute difference from fp32's loss."""
    return float((curves[side] - curves["fp32"]).abs().mean())


def _summary(runs: Sequence[Curves], side: str) -> str:
    distances = [distance(curves, side) for curves in runs]
    return f"{np.mean(distances):.1e} ({min(distances):.1e} to {max(distances):.1e})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=LR)
    parser.add_argument("--seeds", type=int, default=2, help="how many sets of starting weights")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--precisions", nargs="+", choices=["bf16", "fp16"], default=["bf16", "fp16"]
    )
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # The order of a sum depends on the threads.

    print("Mean |loss - fp32's loss| over the steps: the seeds' mean, and their range.\n")
    print("| model | fp32's loss | precision | ours | autocast |\n|---|---|---|---|---|")
    for family in args.models:
        runs = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory(prefix="convergence-") as scratch:
                options = {"seed": seed, "steps": args.steps, "lr": args.lr}
                runs.append(train_all(Path(scratch), family, args.precisions, **options))
        first, last = torch.stack([curves["fp32"] for curves in runs]).mean(0)[[0, -1]]
        for precision in args.precisions:
            sides = (_summary(runs, f"{side} {precision}") for side in ("ours", "autocast"))
            cells = family, f"{first:.2f} to {last:.2f}", precision, *sides
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
