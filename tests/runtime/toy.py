"""A program folder written by hand, and the same model trained by plain PyTorch."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from shardwright.backends import runtime
from shardwright.backends.pytorch.train import fill_template
from shardwright.backends.runtime.checkpoint import CheckpointReader, find_checkpoint
from shardwright.compiler.config.schema import Config
from shardwright.ir.extents import Staging
from tests.runtime import toy_stages

VOCAB, HIDDEN, WIDTH, SEQ_LEN, GLOBAL_BATCH = 23, 7, 5, 6, 12
TOKENS = np.random.default_rng(0).integers(VOCAB, size=200, dtype=np.uint16)
LAYER = {
    "scale": {"shape": [HIDDEN], "copies": ["tp"]},
    "up": {
        "shape": [2 * WIDTH, HIDDEN],
        "shards": {"tp": {"dim": 0, "units": WIDTH, "widths": [1, 1], "repeats": 1}},
    },
    "shift": {"shape": [1, HIDDEN], "role": "frozen"},
    "down": {
        "shape": [HIDDEN, WIDTH],
        "shards": {"tp": {"dim": 1, "units": WIDTH, "widths": [1], "repeats": 1}},
    },
    "gain": {"shape": [], "role": "buffer"},
    "fixed": {"shape": [HIDDEN], "role": "buffer", "persistent": False},
}
_DEFAULTS = {"dtype": "float32", "role": "trainable", "shards": {}, "copies": [], "aliases": []}
ENTRIES = {
    name: {**_DEFAULTS, "persistent": True, "init": {"stored": name}, **entry}
    for name, entry in {
        "embed.table": {"shape": [VOCAB, HIDDEN], "aliases": ["head.table"]},
        **{f"layers.{n}.{key}": entry for n in range(2) for key, entry in LAYER.items()},
        "unused": {"shape": [3], "role": "frozen"},
    }.items()
}


def initial_weights():
    generator = torch.Generator().manual_seed(0)
    return {n: torch.randn(e["shape"], generator=generator) * 0.6 for n, e in ENTRIES.items()}


def make_layout(dp=1, tp=1, pp=1, zero=0):
    def bucket(name, keys, stages):
        tensors = {key: f"{name}.{key}" for key in keys}
        resident = {"beside": None, "params": "none", "optimizer": "none", "reduce": "float32"}
        return resident | {
            "name": name,
            "zero": zero,
            "tensors": tensors,
            "scalars": {},
            "stages": stages,
        }

    stages = [
        {
            "peers": [1 - stage] if pp > 1 else [],
            "buckets": [
                *(bucket(f"layers.{n}", LAYER, [stage]) for n in range(2) if n % pp == stage),
                bucket("empty", [], [stage]),
                bucket("embed", ["table"], list(range(pp))),
            ],
        }
        for stage in range(pp)
    ]
    mesh = [["pp", pp], ["dp", dp], ["tp", tp]]
    layout = {"version": 1, "mesh": mesh, "vocab": VOCAB, "parameters": ENTRIES, "stages": stages}
    return layout | {"zero_group": None, "staging": dataclasses.asdict(Staging())}


def make_settings(**optimizer):
    settings = json.loads(json.dumps(dataclasses.asdict(Config())))
    settings["train"] |= {"steps": 4, "seq_len": SEQ_LEN, "micro_batch": 2, "grad_clip": 0.25}
    settings["train"]["global_batch"] = GLOBAL_BATCH
    settings["optimizer"] |= {"lr": 0.05, "weight_decay": 0.1, **optimizer}
    settings["data"] |= {"shuffle": False, "prepared": {"version": 1, "files": ["tokens.bin"]}}
    return settings | {"compile_command": "compile conf=toy.yaml"}


def write_program(out, settings=None, **parallel):
    layout = make_layout(**parallel)
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(runtime.__file__).parent, out / "runtime", ignore=ignore)
    (out / "train.py").write_text(fill_template([], evaluates=False))
    shutil.copy(toy_stages.__file__, out / "stages.py")
    world_size = int(np.prod([size for _, size in layout["mesh"]]))
    (out / "manifest.json").write_text(json.dumps({"world_size": world_size}))
    (out / "layout.json").write_text(json.dumps(layout))
    (out / "settings.json").write_text(json.dumps(settings or make_settings()))
    save_file(initial_weights(), out / "initial.safetensors")
    TOKENS.tofile(out / "tokens.bin")
    return out


def train_plainly(make_optimizer, steps=4):
    """Returns each step's (loss, grad_norm), and the final state dict."""
    weights = initial_weights()
    trained = {
        n: w.requires_grad_() for n, w in weights.items() if ENTRIES[n]["role"] == "trainable"
    }
    optimizer = make_optimizer(trained)
    samples = torch.from_numpy(TOKENS.astype(np.int64)).unfold(0, SEQ_LEN + 1, SEQ_LEN)
    history = []
    for step in range(steps):
        rows = samples[(step * GLOBAL_BATCH + torch.arange(GLOBAL_BATCH)) % len(samples)]
        x = F.embedding(rows[:, :-1], weights["embed.table"])
        for n in range(2):
            x = x + toy_stages.branch(x, {key: weights[f"layers.{n}.{key}"] for key in LAYER})
        loss = F.cross_entropy(F.linear(x, weights["embed.table"]).mT, rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.25)
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return history, {n: w.detach() for n, w in weights.items() if ENTRIES[n]["persistent"]}


def decayed(kind, **options):
    """A `torch.optim` optimizer with the toy's rate, and its decay on matrices alone."""

    def make(trained):
        groups = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for w in trained.values()]
        return kind(groups, lr=0.05, **options)

    return make


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_checkpoint(run, step=None):
    reader = CheckpointReader(find_checkpoint(run, step))
    return {name: reader.read(name) for name in reader.weights}


def assert_matches(run, expected):
    history, weights = expected
    lines = read_metrics(run)
    assert [line["step"] for line in lines] == list(range(1, len(history) + 1))
    for line, (loss, norm) in zip(lines, history, strict=True):
        assert line["loss"] == pytest.approx(loss, rel=2e-5)
        assert line["grad_norm"] == pytest.approx(norm, rel=2e-4)
    torch.testing.assert_close(read_checkpoint(run), weights, rtol=1e-4, atol=1e-5)
