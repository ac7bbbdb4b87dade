"""The learning rate at each step. docs/optimizer.md has the formulas."""

import math
from collections.abc import Callable, Mapping
from typing import Any

WARMUPS: dict[str, Callable[[float, float], float]] = {
    # From the steps done, and the steps in all, to the share of the rise that is done.
    "linear": lambda done, steps: max(done, 0) / steps,
    "log": lambda done, steps: math.log(done) / math.log(steps) if done > 1 else 0.0,
}

CURVES: dict[str, Callable[[float], float]] = {
    # From the share of a fall that is done to the share of `lr - min_lr` that is left.
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1.0 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1.0,
    "sqrt": lambda done: 1.0 - math.sqrt(done),
}

SCHEDULES = ("constant", "linear", "cosine", "wsd", "inverse_sqrt")

_LATER_SETTINGS = {
    # `shardwright check` also reads the settings of programs that were compiled without these.
    "round_warmup": True,
    "warmup_curve": "linear",
    "warmup_start_lr": 0.0,
    "warmup_start_ratio": None,
    "warmup_delay": 0,
    "decay_delay": 0,
    "cooldown_steps": None,
    "cooldown_curve": "linear",
    "min_lr_ratio": None,
    "first_lr": None,
}


def learning_rate(step: int, settings: Mapping[str, Any]) -> float:
    """Steps count from 1. The warm-up's last step has `lr`, and the decay's has `min_lr`."""
    options, steps = {**_LATER_SETTINGS, **settings["optimizer"]}, settings["train"]["steps"]
    if step == 1 and options["first_lr"] is not None:
        return options["first_lr"]
    ratio, delay = options["warmup_ratio"], options["warmup_delay"]
    peak = options["warmup_steps"] if ratio is None else ratio * steps
    if ratio is not None and options["round_warmup"]:
        peak = round(peak)
    peak = max(peak, 1 - delay)  # Without a warm-up, step 1 has the whole rate.
    if peak and step - delay < peak:
        risen = WARMUPS[options["warmup_curve"]](step - delay, peak)
        start = _rate(options, "warmup_start_lr", "warmup_start_ratio")
        return risen * options["lr"] + (1.0 - risen) * start
    return _decayed(options, step - options["decay_delay"], peak, options["decay_steps"] or steps)


def lowest_rate(options: Mapping[str, Any]) -> float:
    return _rate(options, "min_lr", "min_lr_ratio")


def _rate(options: Mapping[str, Any], name: str, ratio: str) -> float:
    """A rate that may be given as a share of `lr`."""
    return options[name] if options[ratio] is None else options[ratio] * options["lr"]


def _decayed(options: Mapping[str, Any], step: int, peak: float, end: float) -> float:
    lr, min_lr, schedule = options["lr"], lowest_rate(options), options["schedule"]
    if step <= peak or schedule == "constant":
        return lr
    if schedule == "inverse_sqrt":
        return min_lr if step > end else max(min_lr, lr * math.sqrt((peak or 1) / step))
    if step >= end:
        return min_lr
    done = (step - peak) / (end - peak)
    if schedule == "wsd":
        cooldown = options["cooldown_steps"] or (end - peak) / 5
        schedule, done = options["cooldown_curve"], max(0.0, 1.0 - (end - step) / cooldown)
    left = CURVES[schedule](done)
    return left * lr + (1.0 - left) * min_lr
