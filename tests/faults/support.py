"""Programs to break, and ways to reach into their ranks."""

import importlib
import os

import pytest

from shardwright.compiler import compile_program
from tests.runtime.toy import read_metrics
from tests.support.ranks import RankFailure, run_program

SIZES = {"vocab": 256, "layers": 2, "hidden": 16, "heads": 2, "context": 8, "dropout": 0.1}


def compile_gpt(out, *overrides):
    """Shuffled, and with dropout."""
    train = {"steps": 4, "seq_len": 8, "global_batch": 2}
    conf = {"model": {"spec": "gpt", "args": SIZES}, "train": train, "out": str(out)}
    compile_program(conf, ["data.shuffle=true", "optimizer.lr=0.01", *overrides])
    return out


def rank():
    return int(os.environ["RANK"])


def patch(module, path, around):
    """In a rank: send calls of a function of the program to `around(function, ...)`."""
    owner, (*parents, name) = importlib.import_module(module), path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: around(function, *args, **kwargs))


def before_updates(action):
    """An `around` that calls `action(step, optimizer)` when each step has its gradients."""

    def step(update, optimizer, loss):
        action(optimizer.steps + 1, optimizer)
        return update(optimizer, loss)

    def around(train):
        patch("runtime.optimizer", "Optimizer.step", step)
        train()

    return around


def failure(out, *argv, **options):
    with pytest.raises(RankFailure) as caught:
        run_program(out, *argv, **options)
    return caught.value


def numbers(run):
    """What must not depend on how a run got to its end."""
    keys = ("step", "loss", "grad_norm", "lr", "total_tokens")
    return [[line[key] for key in keys] for line in read_metrics(run)]
