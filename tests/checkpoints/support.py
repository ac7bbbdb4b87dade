"""Ways into a running toy program."""

import importlib
import json

import torch

from shardwright.backends.runtime.checkpoint import CheckpointReader, find_checkpoint
from tests.runtime import toy

ADAMW = toy.decayed(torch.optim.AdamW, betas=(0.9, 0.95))


def runtime(name):
    """In a rank: a module of the program's own copy of the runtime."""
    return importlib.import_module(f"runtime.{name}")


def wrap(owner, name, wrapper):
    """Calls to `owner.name(*args)` become `wrapper(original, *args)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))


def wrap_after_step(wrapper):
    wrap(runtime("checkpoint.keeper").Checkpoints, "after_step", wrapper)


def stored(run, step=None):
    """All tensors, moments included."""
    reader = CheckpointReader(find_checkpoint(run, step))
    return {name: reader.read(name) for name in reader.tensors}


def record(run, step):
    return json.loads((find_checkpoint(run, step) / "checkpoint.json").read_bytes())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
