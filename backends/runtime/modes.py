"""Which settings go with which optimizer or schedule. The compiler reads this table too."""

from collections.abc import Mapping, Sequence
from typing import Any

_DECAYING = ("schedule", ("linear", "cosine", "wsd", "inverse_sqrt"))

USED_ONLY_BY = {
    "betas": ("name", ("adamw", "adam")),
    "eps": ("name", ("adamw", "adam")),
    "momentum": ("name", ("sgd",)),
    "decay_steps": _DECAYING,
    "decay_delay": _DECAYING,
    "min_lr": _DECAYING,
    "min_lr_ratio": _DECAYING,
    "cooldown_steps": ("schedule", ("wsd",)),
    "cooldown_curve": ("schedule", ("wsd",)),
}
"""Optimizer settings that take effect only where another one has one of some values."""


def moment_kinds(options: Mapping[str, Any]) -> Sequence[str]:
    """The tensors that the optimizer keeps for each parameter, by `torch.optim`'s names."""
    if options["name"] == "sgd":
        return ["momentum_buffer"] if options["momentum"] else []
    return ["exp_avg", "exp_avg_sq"]
