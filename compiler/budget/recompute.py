"""Choosing what to compute again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from shardwright.compiler.budget.trials import Trials
from shardwright.ir.graph import Call, Graph
from shardwright.ir.strategy import Strategy
from shardwright.passes.chunk_loss import can_chunk, logits_bytes
from shardwright.passes.costs import work

_LARGE_LOGITS = 2**30
"""Bytes from which the loss runs in chunks even where nothing else is recomputed."""
_LONG_CONTEXT = 1024
"""Positions from which it does so under `selective` and `full`."""
_CHUNKS = 8
_CHUNK_TOKENS = 32, 1024
"""Fewer tokens than the first leave a matmul idle, and more than the second gain it nothing."""


def with_recompute(trials: Trials, asked: Strategy) -> Strategy:
    """Decide the loss's chunks and, under `auto`, what is recomputed."""
    strategy = with_loss_chunk(trials.graph, asked)
    return _least_recompute(trials, strategy) if asked.auto_recompute else strategy


def with_loss_chunk(graph: Graph, strategy: Strategy) -> Strategy:
    """Chunks cost one more product with the head, so they are the default only where they pay."""
    if strategy.loss_chunk is not None or not can_chunk(graph):
        return strategy
    recomputes = "full" in (strategy.recompute, strategy.selective)
    is_long = _batch_shape(graph)[1] >= _LONG_CONTEXT
    if (recomputes and is_long) or logits_bytes(graph) >= _LARGE_LOGITS:
        return replace(strategy, loss_chunk=default_chunk(graph))
    return strategy


def _batch_shape(graph: Graph) -> tuple[int, ...]:
    ops = graph.block_of(graph.calls[-1]).forward.ops
    return next(op.result.shape for op in ops if op.kind == "batch" and op.args[0] == "targets")


def default_chunk(graph: Graph) -> int | None:
    """The positions in a chunk of the loss; None where it cannot be chunked or is short."""
    if not can_chunk(graph):
        return None
    samples, positions = _batch_shape(graph)
    least, most = _CHUNK_TOKENS
    size = max(1, min(max(least, samples * positions // _CHUNKS), most) // samples)
    return size if size < positions else None


class _Rung(NamedTuple):
    """One more layer recomputed, or the whole of a model that has no layers."""

    field: Literal["selective", "recompute"]
    module: str | None


def _least_recompute(trials: Trials, strategy: Strategy) -> Strategy:
    """The cheapest that fits each stage. A stage that cannot fit gets all that there is."""
    if all(trials.fitting(strategy)):
        return strategy
    starts = [strategy]
    if strategy.loss_chunk is None and (positions := default_chunk(trials.graph)):
        starts.append(replace(strategy, loss_chunk=positions))
    ladders = [_ladder(trials.graph, calls) for calls in trials.calls_by_stage(strategy)]

    def climb(start: Strategy) -> tuple[int, int, Strategy]:
        def at(heights: list[int]) -> Strategy:
            pairs = zip(ladders, heights, strict=True)
            return _with_rungs(start, [rung for ladder, n in pairs for rung in ladder[:n]])

        found = at(trials.bisect(at, good=list(map(len, ladders)), bad=[-1] * len(ladders)))
        excess = sum(max(0, p.peak.device - (found.budget or 0)) for p in trials.plans(found))
        return excess, _work(trials.program(found).graph), found

    return min(map(climb, starts), key=lambda outcome: outcome[:2])[2]


def _ladder(graph: Graph, calls: Sequence[Call]) -> list[_Rung]:
    """Selective recompute is nearly free, so every layer gets it before any is recomputed whole.

    Early layers go first: a stage's last layer is the first whose activations are needed again.
    """
    layers: list[str | None] = list(dict.fromkeys(call.module for call in calls if call.layer))
    if not any(call.layer for call in graph.calls):
        layers = [None]
    return [*(_Rung("selective", m) for m in layers), *(_Rung("recompute", m) for m in layers)]


def _with_rungs(strategy: Strategy, rungs: Sequence[_Rung]) -> Strategy:
    def extended(field: str) -> tuple[str, ...] | Literal["full"]:
        before, added = getattr(strategy, field), [r.module for r in rungs if r.field == field]
        if before == "full" or None in added:
            return "full"
        return tuple(dict.fromkeys([*before, *filter(None, added)]))

    recompute, selective = extended("recompute"), extended("selective")
    if selective != "full":
        selective = tuple(m for m in selective if recompute != "full" and m not in recompute)
    return replace(strategy, recompute=recompute, selective=selective)


def _work(graph: Graph) -> int:
    each = {name: sum(map(work, block.phases.values())) for name, block in graph.blocks.items()}
    return sum(each[call.block] for call in graph.calls)
