"""How near predictions come, and the constants of a cluster that bring them nearest."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np

from bench.accuracy.published import PublishedRun

DISTINCT = 0.03
"""Runs nearer than this have no order worth predicting."""

_STEP, _ROUNDS = 0.2, 2
_PULL = 0.01
"""Holds a constant near its start where the runs say little about it."""
_OUTLIER = 0.03
"""Larger errors count by their size and not by its square."""


def ordered_pairs(timed: Sequence[tuple[PublishedRun, float]]) -> list[bool]:
    """For each distinct pair of one sweep, whether the predictions have its order."""
    return [
        (first - second) * (a.seconds - b.seconds) > 0
        for (a, first), (b, second) in combinations(timed, 2)
        if a.sweep and a.sweep == b.sweep and a.seconds and b.seconds
        if max(a.seconds, b.seconds) > (1 + DISTINCT) * min(a.seconds, b.seconds)
    ]


def fit(
    ratios: Callable[[dict[str, float]], Sequence[float]], ceilings: Mapping[str, float]
) -> dict[str, float]:
    """The speeds, none above its ceiling, at which predicted over measured times are nearest 1.

    Time is nearly linear in how many times slower than its ceiling each speed is.
    """
    top, identity = np.array(list(ceilings.values())), np.eye(len(ceilings))

    def speeds(slowing: np.ndarray) -> dict[str, float]:
        return dict(zip(ceilings, map(float, top / (1 + slowing)), strict=True))

    slowing = np.zeros(len(top))
    for _ in range(_ROUNDS):
        here = np.array(ratios(speeds(slowing)))
        moved = np.array([ratios(speeds(slowing + _STEP * unit)) for unit in identity])
        slopes = (moved - here).T / _STEP
        slowing = _linear_fit(slopes, slopes @ slowing + 1 - here)
    return speeds(slowing)


def _linear_fit(slopes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The x >= 0 for which `slopes @ x` is nearest `targets`, a coordinate at a time."""
    x = np.zeros(slopes.shape[1])
    for turn in range(2000 * len(x)):
        index, misses = turn % len(x), slopes @ x - targets
        column = slopes[:, index]
        weighted = column / np.maximum(1, abs(misses) / _OUTLIER)
        gradient = weighted @ misses + _PULL**2 * x[index]
        x[index] = max(0, x[index] - gradient / (weighted @ column + _PULL**2))
    return x
