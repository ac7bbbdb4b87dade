"""Choosing pipeline cuts so that the slowest chunk is as fast as it can be."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.ir import paths
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph, Region
from shardwright.passes.costs import work
from shardwright.passes.pipeline import cut_points
from shardwright.passes.training_work import training_work

_WORTH_AN_EMPTY_STAGE = 0.9
"""A chunk goes without layers only for this much of a gain: its device's memory would be idle."""


def balanced_cuts(graph: Graph, chunks: int) -> tuple[str, ...]:
    """The module that starts each chunk after the first. Embedding, head and loss count too."""
    points = cut_points(graph)
    if len(points) < chunks - 1:
        raise UserError(
            f"the model cannot be cut into {chunks} pipeline chunks",
            key="parallel.pp",
            note=f"it has {len(points) + 1} parts: those of its layers, and what lies around them",
            help="use fewer stages or chunks, or name smaller modules with `cut before`",
        )
    costs = training_work(graph, lambda op: work(Region(ops=(op,))))
    before = [0, *accumulate(cost + 3 for cost in costs)]  # No call is free.
    ends = 0, len(graph.calls)

    def slowest(cuts: Sequence[int]) -> int:
        return max(before[b] - before[a] for a, b in pairwise([0, *cuts, ends[1]]))

    def best(candidates: Sequence[int]) -> list[int]:
        places = [ends[0], *candidates, ends[1]]
        return [places[k] for k in _partition([before[place] for place in places], chunks)]

    cuts = best(list(points))
    between_layers = [i for i in points if graph.calls[i].layer and graph.calls[i - 1].layer]
    if len(between_layers) >= chunks - 1:
        with_layers = best(between_layers)
        cuts = cuts if slowest(cuts) < _WORTH_AN_EMPTY_STAGE * slowest(with_layers) else with_layers
    return tuple(points[index] for index in cuts)


def cuts_within_layers(graph: Graph) -> tuple[str, ...]:
    """Each sub-module of a layer that follows one with a matrix, such as the norm before an MLP."""
    cuts = []
    for call in (call for call in graph.calls if call.layer):
        has_matrix: dict[str, bool] = {}
        for op in graph.block_of(call).forward.ops:
            module = paths.absolute(op.origin.module, call.module)
            inside = [p for p in paths.prefixes(module) if p.startswith(f"{call.module}.")]
            if op.kind == "weight" and inside:
                has_matrix[inside[0]] = has_matrix.get(inside[0]) or op.result.ndim >= 2
        cuts += [child for earlier, child in pairwise(has_matrix) if has_matrix[earlier]]
    return tuple(cuts)


def _partition(totals: Sequence[int], parts: int) -> list[int]:
    """Inner indices into rising `totals`: first the largest part is least, then all are even."""
    last = len(totals) - 1

    def fits(limit: int) -> bool:
        end = 0
        for _ in range(parts):
            end = bisect_right(totals, totals[end] + limit) - 1
        return end == last

    low, limit = 0, totals[-1]
    while low < limit:
        middle = (low + limit) // 2
        low, limit = (low, middle) if fits(middle) else (middle + 1, limit)

    # For each end, the least sum of squares with which so many parts reach it, and their cuts.
    reached: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for left in reversed(range(parts)):
        further: dict[int, tuple[int, list[int]]] = {}
        for start, (squares, cuts) in reached.items():
            for end in range(start + 1, bisect_right(totals, totals[start] + limit)):
                if totals[last] - totals[end] <= left * limit:
                    option = squares + (totals[end] - totals[start]) ** 2, [*cuts, end]
                    further[end] = min(option, further.get(end, option))
        reached = further
    return reached[last][1][:-1]
