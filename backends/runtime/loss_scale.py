"""fp16's loss scale: as large as it can be without a gradient overflowing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_LARGEST = 2.0**48
"""So that a run whose gradients are all zero cannot grow the scale to infinity."""


class LossScale:
    """It lives on the device and follows a flag that all ranks share, so they stay in step."""

    def __init__(self, options: Mapping[str, Any], device: torch.device) -> None:
        self._options = options
        self.value = torch.full((), float(options["initial"]), device=device)
        self._clean_steps = torch.zeros((), device=device)
        self._overflows = torch.zeros((), device=device)

    def can_fall(self, value: float) -> bool:
        """Whether an overflow at this scale is part of the search for the right one."""
        return bool(self._options["dynamic"] and value > self._options["min"])

    def update(self, overflowed: Tensor) -> None:
        """`overflowed` is 0 or 1."""
        options = self._options
        if not options["dynamic"]:
            return
        clean_steps = (self._clean_steps + 1) * (1 - overflowed)
        overflows = self._overflows + overflowed
        grows = clean_steps >= options["window"]
        falls = overflowed * overflows >= options["hysteresis"]
        factor = torch.where(grows, 2.0, torch.where(falls, 0.5, 1.0))
        self.value = (self.value * factor).clamp(options["min"], max(_LARGEST, options["initial"]))
        self._clean_steps, self._overflows = clean_steps * ~grows, overflows * ~grows

    def record(self) -> dict[str, float]:
        return {
            "value": self.value.item(),
            "clean_steps": self._clean_steps.item(),
            "overflows": self._overflows.item(),
        }

    def restore(self, record: Mapping[str, float]) -> None:
        if self._options["dynamic"]:
            self.value.fill_(max(record["value"], self._options["min"]))
            self._clean_steps.fill_(record["clean_steps"])
            self._overflows.fill_(record["overflows"])
