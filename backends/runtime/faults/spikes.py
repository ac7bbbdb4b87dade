"""Telling a spike in the loss from its usual noise."""

import statistics
from collections.abc import Mapping
from typing import Any

LEAST_HISTORY = 20
"""Losses that are needed, unless the window is shorter, before any counts as high."""
_SIGMAS_PER_MAD = 1.4826  # for normal noise
_LEAST_DEVIATION = 0.01
"""Of the median. Or a very smooth loss would make a spike of any wobble."""


class Spikes:
    """Keeps its history in `record`, which is JSON, so that a resumed run judges alike."""

    def __init__(self, options: Mapping[str, Any], record: dict[str, Any]) -> None:
        self._options = options
        self._usual: list[float] = record.setdefault("usual", [])
        self._high: list[float] = record.setdefault("high", [])

    @property
    def streak(self) -> int:
        """How many of the latest losses were high."""
        return len(self._high)

    def judge(self, loss: float) -> str | None:
        """Note a finite loss. If it completes a spike, describe that."""
        if not self._is_high(loss):
            self._high.clear()
            self._usual.append(loss)
            del self._usual[: -self._options["spike_window"]]
            return None
        self._high.append(loss)
        if self.streak < self._options["spike_steps"]:
            return None
        return f"the loss rose from about {statistics.median(self._usual):.4g} to {loss:.4g}"

    def forget(self) -> None:
        """Take the losses to come as the usual ones."""
        self._usual.clear()
        self._high.clear()

    def _is_high(self, loss: float) -> bool:
        sigmas = self._options["spike_sigmas"]
        if sigmas is None or len(self._usual) < min(LEAST_HISTORY, self._options["spike_window"]):
            return False
        median = statistics.median(self._usual)
        deviation = _SIGMAS_PER_MAD * statistics.median(abs(each - median) for each in self._usual)
        return loss > median + sigmas * max(deviation, _LEAST_DEVIATION * abs(median))
