"""Who orthogonalises each of Muon's matrices, and what travels for that in the update.

A stage's ranks work in rounds, in which each gets one lot of matrices. Along each line of ranks
that holds a matrix, its parts go to the rank whose lot it is in, and the result comes back the same
way. `runtime/muon_lines.py` does what is sized here.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import torch

from shardwright.ir.extents import extent, trained_parts
from shardwright.ir.graph import Graph, Parameter
from shardwright.ir.program import Bucket, Stage
from shardwright.ir.types import Shard

DTYPE = torch.bfloat16
"""That in which matrices are orthogonalised, and so in which they travel."""
SMALL_LOT = 2**22
"""A lot holds this many elements, or as many as the largest matrix has."""


class Line(NamedTuple):
    """`size` ranks, `stride` apart on an axis, and what each has of a matrix."""

    holds: Literal["copies", "slices", "shards"]
    axis: str
    size: int
    stride: int = 1


class Matrix(NamedTuple):
    """A parameter, or one of those that are stacked in a rank's shard of it."""

    name: str
    place: int
    """In the stack."""
    shape: tuple[int, ...]
    """Of the whole matrix."""
    steps: int
    elements: range
    """Where its tp shard lies in the bucket's flat buffer."""
    slice: int
    """The length of that buffer's ZeRO slices."""

    @property
    def flops(self) -> int:
        short, long = sorted(self.shape)
        return self.steps * 2 * short**2 * (2 * long + short)

    @property
    def temporaries(self) -> int:
        """The elements alive in an iteration: the old matrix, the new one and two squares."""
        return 2 * math.prod(self.shape) + 2 * min(self.shape) ** 2


class Exchange(NamedTuple):
    """The elements of one collective's larger tensor."""

    line: Line
    first: int
    """On the stage's first rank."""
    most: int


@dataclass(frozen=True)
class Round:
    lines: tuple[Line, ...]
    lots: tuple[tuple[Matrix, ...], ...]
    """One for each rank. Each line divides them into equal runs, for the next line to divide."""

    @cached_property
    def exchanges(self) -> tuple[Exchange, ...]:
        """One for each line."""
        return tuple(map(self._exchange, range(len(self.lines))))

    @cached_property
    def owned(self) -> int:
        """The most elements that a rank owns of the round's matrices."""
        return max(_by_owner(chain(*self.lots)).values())

    @cached_property
    def scratch(self) -> int:
        """The most elements that a rank holds in the round's buffers at once."""
        inner = max(matrix.temporaries for lot in self.lots for matrix in lot)
        for depth, (line, _, most) in reversed(list(enumerate(self.exchanges))):
            if line.holds == "copies":
                inner = max(inner, most)
            else:  # The parts as they arrive are freed once they are joined.
                joined = max(_arriving(line, run) for run in self._runs(depth + 1))
                inner = joined + max(inner, joined)
        return self.owned + inner

    def _runs(self, depth: int) -> list[list[Matrix]]:
        """The matrices of the ranks that have one place on each of the first `depth` lines."""
        length = math.prod(line.size for line in self.lines[depth:])
        return [list(chain(*self.lots[n : n + length])) for n in range(0, len(self.lots), length)]

    def _exchange(self, depth: int) -> Exchange:
        line, parts = self.lines[depth], self._runs(depth + 1)
        if line.holds == "copies":  # Each rank's part is padded to the longest.
            owned = list(map(_by_owner, parts))
            first = max(each[0] for each in owned[: line.size])
            most = max(max(each.values(), default=0) for each in owned)
            return Exchange(line, line.size * first, line.size * most)
        count = _by_owner if line.holds == "slices" else lambda run: Counter({0: _local(run)})
        leaving = list(map(count, self._runs(depth)))
        arriving = [_arriving(line, run) for run in parts]
        most = max(chain(arriving, *(each.values() for each in leaving)))
        return Exchange(line, max(leaving[0][0], arriving[0]), most)


def rounds(graph: Graph, stage: Stage) -> list[Round]:
    """Matrices share a round only if they are held along the same lines."""
    teams: dict[tuple[Line, ...], list[Matrix]] = defaultdict(list)
    for bucket in (bucket for bucket in stage.buckets if has_matrices(graph, bucket)):
        size = extent(graph, bucket)
        for name, part in trained_parts(graph, bucket).items():
            if (parameter := graph.parameters[name]).muon_steps:
                lines = _lines(graph, bucket, size.owners, parameter)
                teams[lines] += _matrices(parameter, part, size.slice)
    return [each for lines, team in teams.items() for each in _deal(lines, tuple(team), SMALL_LOT)]


def has_matrices(graph: Graph, bucket: Bucket) -> bool:
    return any(graph.parameters[name].muon_steps for name in bucket.parameters)


def owned_elements(graph: Graph, stage: Stage) -> int:
    """What the average rank owns of the stage's matrices."""
    return sum(
        graph.parameters[name].type.numel // owners
        for bucket in stage.buckets
        if has_matrices(graph, bucket)
        for owners in [extent(graph, bucket).owners]
        for name in bucket.parameters
        if graph.parameters[name].muon_steps
    )


def moment_elements(graph: Graph, bucket: Bucket, moments: int) -> int:
    """The most in any slice. Muon's matrices have one moment, and the rest have `moments`."""
    size = extent(graph, bucket)
    if not has_matrices(graph, bucket):
        return moments * min(size.slice, size.trained)
    held = Counter[int]()
    for name, part in trained_parts(graph, bucket).items():
        for owner, elements in _cut(part, size.slice):
            held[owner] += elements * (1 if graph.parameters[name].muon_steps else moments)
    return max(held.values())


def _lines(graph: Graph, bucket: Bucket, owners: int, parameter: Parameter) -> tuple[Line, ...]:
    """A split of the stack is no line, since it leaves each matrix on one rank."""
    mesh, split = graph.mesh, parameter.type.placement("tp")
    tp = mesh.size("tp")
    cuts_matrix = isinstance(split, Shard) and split.dim >= len(parameter.type.shape) - 2
    lines = (
        Line("copies", bucket.axis(mesh), bucket.holders(mesh) // owners, owners),
        Line("copies", "tp", 1 if isinstance(split, Shard) else tp),
        Line("slices", bucket.axis(mesh), owners),
        Line("shards", "tp", tp if cuts_matrix else 1),
    )
    return tuple(line for line in lines if line.size > 1)


def _matrices(parameter: Parameter, part: range, slice: int) -> Iterator[Matrix]:
    shape, length = parameter.type.global_shape[-2:], math.prod(parameter.type.shape[-2:])
    for place, start in enumerate(part[::length]):
        elements = range(start, start + length)
        yield Matrix(parameter.name, place, shape, parameter.muon_steps, elements, slice)


@lru_cache(maxsize=256)
def _deal(lines: tuple[Line, ...], matrices: tuple[Matrix, ...], room: int) -> tuple[Round, ...]:
    """The costliest first, each to the rank with the least work, until that one's lot is full."""
    sizes = [line.size for line in lines]
    room = max(room, *(math.prod(matrix.shape) for matrix in matrices))
    # Where there are few matrices, this order takes them to as many nodes as it can.
    turns: list[int] = np.arange(math.prod(sizes)).reshape(sizes[::-1]).T.flatten().tolist()
    waiting, dealt = sorted(matrices, key=lambda matrix: -matrix.flops)[::-1], []
    while waiting:
        lots: list[list[Matrix]] = [[] for _ in turns]
        loads = [(0, turn, 0) for turn in range(len(turns))]
        while waiting and loads[0][2] + math.prod(waiting[-1].shape) <= room:
            matrix, (flops, turn, elements) = waiting.pop(), loads[0]
            lots[turn].append(matrix)
            load = flops + matrix.flops, turn, elements + math.prod(matrix.shape)
            heapq.heapreplace(loads, load)
        dealt.append(Round(lines, tuple(tuple(lots[turn]) for turn in turns)))
    return tuple(dealt)


def _local(matrices: Sequence[Matrix]) -> int:
    return sum(len(matrix.elements) for matrix in matrices)


def _arriving(line: Line, matrices: Sequence[Matrix]) -> int:
    return _local(matrices) * (line.size if line.holds == "shards" else 1)


def _by_owner(matrices: Iterable[Matrix]) -> Counter[int]:
    owned = Counter[int]()
    for (elements, slice), count in Counter((m.elements, m.slice) for m in matrices).items():
        for owner, length in _cut(elements, slice):
            owned[owner] += count * length
    return owned


def _cut(part: range, slice: int) -> Iterator[tuple[int, int]]:
    """Each ZeRO slice that has some of these elements, and how many."""
    for owner in range(part.start // slice, -(-part.stop // slice)):
        yield owner, min(part.stop, (owner + 1) * slice) - max(part.start, owner * slice)
