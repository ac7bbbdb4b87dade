"""How far the program's values lie from the plain model's, and how far rounding can take them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwright.compiler.check.boundaries import Boundary
from shardwright.compiler.check.messages import Piece

Kind = Literal[
    "output", "loss", "input gradient", "gradient", "gradient norm", "direction", "update"
]

TOLERANCES: dict[Kind, float] = {
    # Relative, in the L2 norm, and in the order in which a fault shows.
    "output": 2e-5,
    "loss": 2e-5,
    "input gradient": 2e-4,
    "gradient": 1e-3,
    "gradient norm": 2e-4,
    "direction": 2**-8,  # Muon rounds it to bf16.
    "update": 1e-3,
}
EPSILON = torch.finfo(torch.float32).eps
ZERO_MARGIN = 10
"""Terms that cancel also leave the rounding inside an attention kernel, which no trial has."""


class Sample(NamedTuple):
    dp: int
    micro_batch: int


class Key(NamedTuple):
    kind: Kind
    subject: int | str | None = None
    """A call's index or a parameter's name; None for the whole step."""
    position: int = 0
    sample: Sample | None = None

    @classmethod
    def of(cls, boundary: Boundary, sample: Sample) -> "Key":
        kind: Kind = "output" if boundary.phase == "forward" else "input gradient"
        return cls(kind, boundary.call, boundary.position, sample)


Values = dict[Key, Tensor]


@dataclass(frozen=True)
class Whole:
    """A tensor put together from the ranks. Where several hold an element, the first counts."""

    values: Tensor
    spread: float = 0.0
    """The furthest that another rank's copy lies from it."""
    outlier: int | None = None
    """That rank."""


@dataclass(kw_only=True)
class Measurement:
    step: int
    key: Key
    distance: float
    size: float
    """The norm of the plain model's value."""
    tolerated: float
    rounding: float = 0.0
    """What measurement has added to `tolerated`."""
    is_zero: bool = False
    """Whether the value is zero but for rounding."""
    factor: float | None = None
    """The program's value over the plain model's, if one is a multiple of the other."""
    outlier: int | None = None
    """A rank whose copy differs from the others'."""

    @property
    def agrees(self) -> bool:
        return self.distance <= self.tolerated + self.rounding

    @property
    def error(self) -> float:
        return _ratio(self.distance, self.size)

    @property
    def limit(self) -> float:
        return _ratio(self.tolerated + self.rounding, self.size)

    @property
    def share_of_limit(self) -> float:
        return _ratio(self.distance, self.tolerated + self.rounding)


def _ratio(a: float, b: float) -> float:
    return a / b if b else math.inf if a else 0.0


def norm(tensor: Tensor) -> float:
    """In fp64, since fp32's norm of a large tensor is itself off by more than the tolerances."""
    parts = tensor.detach().reshape(-1).split(2**20)
    return math.hypot(*(float(part.double().norm()) for part in parts))


def distance(a: Tensor, b: Tensor) -> float:
    """Infinite where one side alone is not finite. Masks hold equal infinities."""
    if not a.is_floating_point():
        a, b = a.double(), b.double()
    found = norm(a - b)
    if not math.isfinite(found):
        found = norm((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0))
    return found if math.isfinite(found) else math.inf


def assemble(shape: Sequence[int], pieces: Iterable[tuple[int, Piece]]) -> Whole | None:
    """From each rank's boxes. What no rank holds is NaN."""
    boxes = [
        (rank, tuple(map(_span, piece.offsets, piece.values.shape)), piece.values)
        for rank, piece in pieces
    ]
    if not boxes:
        return None
    first = boxes[0][2]
    whole = first.new_full(tuple(shape), math.nan if first.is_floating_point() else 0)
    for _, box, values in reversed(boxes):
        whole[box] = values
    spreads: dict[int, float] = {}
    for rank, box, values in boxes:
        if not torch.equal(values, whole[box]):
            spreads[rank] = math.hypot(spreads.get(rank, 0), distance(values, whole[box]))
    outlier = max(spreads, key=spreads.__getitem__, default=None)
    return Whole(whole, max(spreads.values(), default=0.0), outlier)


def _span(start: int, size: int) -> slice:
    return slice(start, start + size)


def measure(
    step: int,
    key: Key,
    found: Whole,
    expected: Tensor,
    *,
    size: float | None = None,
    slack: float = 0.0,
) -> Measurement:
    """`size` is what the tolerance is relative to, if that is not `expected`."""
    if size is None:
        size = norm(expected)
        size = size if math.isfinite(size) else norm(expected.nan_to_num(0, 0, 0))
    apart, tolerated = distance(found.values, expected), TOLERANCES[key.kind] * size + slack
    is_multiple = tolerated < apart < math.inf and size > 0 and key.kind != "update"
    return Measurement(
        step=step,
        key=key,
        distance=max(apart, found.spread),
        size=size,
        tolerated=tolerated,
        factor=_factor(found.values, expected, apart) if is_multiple else None,
        outlier=found.outlier if found.spread > tolerated else None,
    )


def _factor(found: Tensor, expected: Tensor, apart: float) -> float | None:
    factor = float((found * expected).sum() / expected.square().sum())
    return factor if distance(found, factor * expected) < 1e-2 * apart else None


class Trial(NamedTuple):
    """Another run of the plain model, which differs from the first by rounding alone."""

    run: Callable[[], Values]
    margin: float
    """The multiple of that difference which the program is allowed."""
    finds_zeros: bool = False


class Yardstick:
    """Measures how much of the plain model's values is rounding, when a tolerance is exceeded."""

    def __init__(self, values: Values, trials: Iterable[Trial]) -> None:
        self._values = values
        self._trials = list(trials)
        self._rounding: dict[Key, float] = {}
        self._zeros: set[Key] = set()

    def apply(self, measurements: Iterable[Measurement]) -> None:
        """Widen the limits that are exceeded, with as few runs as will do."""
        doubtful = [each for each in measurements if not each.agrees and each.key in self._values]
        while True:
            for each in doubtful:
                each.rounding = self._rounding.get(each.key, 0.0)
                each.is_zero = each.key in self._zeros
            if all(each.agrees for each in doubtful) or not self._trials:
                return
            self._learn(self._trials.pop(0))

    def _learn(self, trial: Trial) -> None:
        other, total = trial.run(), float(self._values[Key("gradient norm")])
        for key in other.keys() & self._values.keys():
            pair = other[key], self._values[key]
            error = distance(*pair)
            self._allow(key, trial.margin * error)
            # What is left where terms cancel can be anything up to their rounding, even 0.
            may_be_zero = trial.finds_zeros and key.kind == "gradient"
            if may_be_zero and min(map(norm, pair)) <= error < math.inf:
                self._zeros.add(key)
                self._allow(key, max(EPSILON * total, ZERO_MARGIN * error))

    def _allow(self, key: Key, rounding: float) -> None:
        if math.isfinite(rounding):
            self._rounding[key] = max(self._rounding.get(key, 0.0), rounding)
