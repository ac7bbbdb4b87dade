"""The learning rate at each step."""

import math
from collections.abc import Callable, Mapping
from typing import Any

DECAYS: dict[str, Callable[[float], float]] = {
    # From the share of the decay that is done to the share of `lr - min_lr` that is left.
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1.0 + math.cos(math.pi * done)) / 2,
    "wsd": lambda done: min(1.0, 5 * (1.0 - done)),  # level, then linear over the last fifth
}


def learning_rate(step: int, settings: Mapping[str, Any]) -> float:
    """Steps count from 1. The warm-up's last step has `lr`, and the decay's has `min_lr`."""
    optimizer, steps = settings["optimizer"], settings["train"]["steps"]
    lr, min_lr, ratio = optimizer["lr"], optimizer["min_lr"], optimizer["warmup_ratio"]
    peak = max(1, optimizer["warmup_steps"] if ratio is None else round(ratio * steps))
    if step <= peak:
        return lr * (step / peak)
    end = optimizer["decay_steps"] or steps
    done = 1.0 if step >= end else (step - peak) / (end - peak)
    left = DECAYS[optimizer["schedule"]](done)
    return left * lr + (1.0 - left) * min_lr
