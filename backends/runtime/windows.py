"""The pieces in which the optimizer goes through a bucket's slice, worked out once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .flat import Share
from .mesh import Axis

K = TypeVar("K", bound=Hashable)
Rule = tuple[tuple[float, float], bool]
"""lr_scale and weight_decay, and whether Muon makes the update."""

NORM_CHUNK = 2**18
"""In float32 on the CPU, the norm of 30M elements is off by 1e-3; by chunks of this size, 1e-6."""


@dataclass(frozen=True)
class Window:
    """Some consecutive elements of a slice. The other spans count from its start."""

    span: slice
    stepped: Mapping[Rule, list[slice]]
    counted: list[slice]
    """This rank's part of the norm. Replicas divide the work, so each element counts once."""
    screened: list[slice]
    """No sum has made these alike over tp, so what is not finite may be on this rank alone."""


def plan_window(
    span: slice, shares: Sequence[Share], rules: Mapping[str, Rule], tp: Axis
) -> Window:
    def is_screened(share: Share) -> bool:
        return tp.size > 1 and tp in share.replicas and "tp" not in share.entry["copies"]

    counted = []
    for replicas, runs in _runs(span, shares, lambda share: share.replicas).items():
        for run in runs:
            own = range(run.start, run.stop)
            for axis in replicas:
                start, stop = (len(own) * (axis.index + n) // axis.size for n in (0, 1))
                own = own[start:stop]
            counted += [slice(n, min(n + NORM_CHUNK, own.stop)) for n in own[::NORM_CHUNK]]
    stepped = _runs(span, shares, lambda share: rules[share.name])
    return Window(span, stepped, counted, _runs(span, shares, is_screened).get(True, []))


def _runs(
    window: slice, shares: Iterable[Share], key: Callable[[Share], K]
) -> dict[K, list[slice]]:
    """What the shares have in the window, with neighbours of one key joined."""
    runs: dict[K, list[slice]] = defaultdict(list)
    for share in shares:
        span = share.weights.span
        start = max(span.start, window.start) - window.start
        stop = min(span.stop, window.stop) - window.start
        if start < stop:
            alike = runs[key(share)]
            if alike and alike[-1].stop == start:
                start = alike.pop().start
            alike.append(slice(start, stop))
    return runs
