"""Which settings go with which optimizer or schedule. The compiler reads this table too."""

USED_ONLY_BY = {
    "betas": ("name", ("adamw", "adam")),
    "eps": ("name", ("adamw", "adam")),
    "momentum": ("name", ("sgd",)),
    "decay_steps": ("schedule", ("linear", "cosine", "wsd")),
    "min_lr": ("schedule", ("linear", "cosine", "wsd")),
}
"""Optimizer settings that take effect only where another one has one of some values."""
