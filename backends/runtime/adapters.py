"""Low-rank adapters, as layout.json and checkpoints describe them.

A layer `L` with one has the parameters `L.lora_A.weight` and `L.lora_B.weight`. Both entries have

    "adapts": {"weight": the first name of L's weight, "scale": alpha / rank, "transposed": BOOL}

and the layer applies `weight + scale * B @ A`, or that product's transpose for an [in, out] weight.
"""

from collections.abc import Mapping
from typing import Any

DOWN, UP = "lora_A", "lora_B"
NEW_HEAD = "new_head"
"""Marks the entries of a fresh head, which is trained beside the adapters and goes with them."""


def adapters_in(entries: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """`entries` are a layout's `parameters`, or a checkpoint's `weights`."""
    return {name for name, entry in entries.items() if "adapts" in entry}
