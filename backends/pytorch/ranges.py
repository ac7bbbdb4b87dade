"""Writing many like things shortly: lists of calls, sets of indices, and repeats as loops."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


def describe_calls(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 3 else [names[0], names[1], "...", names[-1]])


def plus(variable: str, offset: int) -> str:
    return f"{variable} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else variable


def range_text(span: range) -> str:
    if span.step == -1:
        return f"reversed({range_text(span[::-1])})"
    bounds = [span.start, span.stop, *([span.step] if span.step != 1 else [])]
    return f"range({', '.join(map(str, bounds[1:] if bounds == [0, span.stop] else bounds))})"


def membership(variable: str, chosen: Sequence[int], span: range) -> str:
    """A condition that holds for the chosen values of a loop's variable, and for no others."""
    inside, every = sorted(chosen), sorted(span)
    if inside == every[: len(inside)]:
        return f"{variable} < {every[0] + len(inside)}"
    if inside == every[-len(inside) :]:
        return f"{variable} >= {inside[0]}"
    if len(inside) == 1:
        return f"{variable} == {inside[0]}"
    if len({b - a for a, b in pairwise(inside)}) == 1:
        return (
            f"{variable} in {range_text(range(inside[0], inside[-1] + 1, inside[1] - inside[0]))}"
        )
    return f"{variable} in {tuple(inside)}"


@dataclass(frozen=True)
class Statement:
    """Code that has a `{}` for each micro-batch number in it."""

    template: str
    numbers: tuple[int, ...] = ()
    phase: str = ""
    """The phase that it runs, if any."""


@dataclass(frozen=True)
class Loop:
    """`body`, and then `count - 1` more times with every number greater by `stride`."""

    body: tuple["Statement | Loop", ...]
    count: int
    stride: int


def roll(statements: Sequence[Statement]) -> list[Statement | Loop]:
    """The same statements, with each stretch that repeats as a loop."""
    rolled: list[Statement | Loop] = []
    start = 0
    while start < len(statements):
        period, count, stride = _longest_repeat(statements, start)
        if count > 1:
            rolled.append(Loop(tuple(roll(statements[start : start + period])), count, stride))
        else:
            rolled.append(statements[start])
        start += period * count
    return rolled


def _longest_repeat(statements: Sequence[Statement], start: int) -> tuple[int, int, int]:
    best, left = (1, 1, 0), len(statements) - start
    for period in range(1, left // 2 + 1):
        if statements[start + period].template != statements[start].template:
            continue
        if best[1] > 1 and period % best[0] == 0 and period < best[0] * best[1]:
            continue  # several turns of the loop already found
        strides: set[int] = set()
        length = period
        while length < left:
            earlier, later = statements[start + length - period], statements[start + length]
            if earlier.template != later.template:
                break
            seen = strides | {b - a for a, b in zip(earlier.numbers, later.numbers, strict=True)}
            if len(seen) > 1:
                break
            strides, length = seen, length + 1
        count, stride = length // period, max(strides, default=0)
        if count > 1 and stride > 0 and period * count > best[0] * best[1]:
            best = period, count, stride
    return best
