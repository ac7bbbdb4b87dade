"""Which settings go with which optimizer or schedule. The compiler reads this table too."""

from collections.abc import Mapping, Sequence
from typing import Any

_DECAYING = ("schedule", ("linear", "cosine", "wsd", "inverse_sqrt"))
_MUON = ("name", ("muon",))

USED_ONLY_BY = {
    "betas": ("name", ("adamw", "adam", "muon")),
    "eps": ("name", ("adamw", "adam", "muon")),
    "momentum": ("name", ("sgd", "muon")),
    "nesterov": _MUON,
    "ns_steps": _MUON,
    "ns_coefficients": _MUON,
    "adjust_lr_fn": _MUON,
    "muon_lr_scale": _MUON,
    "decay_steps": _DECAYING,
    "decay_delay": _DECAYING,
    "min_lr": _DECAYING,
    "min_lr_ratio": _DECAYING,
    "cooldown_steps": ("schedule", ("wsd",)),
    "cooldown_curve": ("schedule", ("wsd",)),
}
"""Optimizer settings that take effect only where another one has one of some values."""


def is_muons(entry: Mapping[str, Any]) -> bool:
    """Whether Muon steps one of the layout's parameters."""
    return bool(entry.get("muon"))


def moment_kinds(options: Mapping[str, Any], entry: Mapping[str, Any] = {}) -> Sequence[str]:
    """The tensors that the optimizer keeps for a parameter, by `torch.optim`'s names."""
    if is_muons(entry):
        return ["momentum_buffer"]
    if options["name"] == "sgd":
        return ["momentum_buffer"] if options["momentum"] else []
    return ["exp_avg", "exp_avg_sq"]
