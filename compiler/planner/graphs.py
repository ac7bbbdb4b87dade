"""The front of `lowering.lower` for many layouts, with each result made once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from shardwright.compiler import lowering
from shardwright.compiler.balance import balanced_cuts
from shardwright.compiler.budget import Trials
from shardwright.compiler.budget.recompute import with_loss_chunk
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Graph
from shardwright.ir.strategy import Strategy
from shardwright.passes.base import Pass
from shardwright.passes.pipeline import cut_points

T = TypeVar("T")


class Memo:
    """Remembers refusals as well as results."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            try:
                self._known[key] = make()
            except UserError as error:
                self._known[key] = error
        if isinstance(found := self._known[key], UserError):
            raise found.with_traceback(None)
        return found


def apply(graph: Graph, passes: Iterable[Pass[Graph, Graph]]) -> Graph:
    for step in passes:
        graph = step.apply(graph)
    return graph


def splitting_key(samples: int, strategy: Strategy) -> Hashable:
    """All that differs between the layouts' blocks before the backward."""
    axes = tuple(each for each in strategy.mesh.sizes if each[0] not in ("dp", "pp"))
    return samples, axes, strategy.sequence, strategy.cuts


class Graphs:
    """`trace` gives the graph, with its loss, for a micro-batch of so many samples."""

    def __init__(self, trace: Callable[[int, Strategy], Graph]) -> None:
        self._trace, self._once = trace, Memo()

    def split(self, samples: int, strategy: Strategy) -> Graph:
        def make() -> Graph:
            folded = replace(self._folded(samples, strategy), mesh=strategy.mesh)
            return apply(folded, lowering.splitting(strategy))

        without_ep = replace(strategy, mesh=replace(strategy.mesh, ep=1))  # A later pass deals out.
        graph = self._once(("split", splitting_key(samples, without_ep)), make)
        return replace(graph, mesh=strategy.mesh)

    def parts(self, samples: int, strategy: Strategy) -> int:
        """The most chunks that can be had without cutting a layer."""
        key = "parts", splitting_key(samples, strategy)
        return self._once(key, lambda: len(cut_points(self.split(samples, strategy))) + 1)

    def cut(self, samples: int, strategy: Strategy) -> tuple[Strategy, tuple[str, ...]]:
        """The cuts, and the strategy for which to fold: one that names any inside layers."""
        chunks = strategy.mesh.size("pp") * strategy.chunks
        if strategy.cuts is not None:
            return strategy, strategy.cuts
        if chunks > self.parts(samples, strategy):
            graphs = self._canonical(samples, strategy), self._folded(samples, strategy)
            cuts = self._once(
                ("finer", samples, chunks), lambda: lowering.finer_cuts(*graphs, chunks)
            )
            return replace(strategy, cuts=cuts), cuts
        key = "cuts", splitting_key(samples, strategy), chunks
        return strategy, self._once(
            key, lambda: balanced_cuts(self.split(samples, strategy), chunks)
        )

    def trials(self, samples: int, strategy: Strategy, cuts: tuple[str, ...]) -> Trials:
        graph = self._once(
            ("backward", splitting_key(samples, strategy), cuts),
            lambda: apply(self.split(samples, strategy), lowering.differentiating(strategy, cuts)),
        )
        return Trials(replace(graph, mesh=strategy.mesh), lowering.after_backward)

    def with_loss_chunk(self, samples: int, strategy: Strategy) -> Strategy:
        def make() -> int | None:
            return with_loss_chunk(self.trials(samples, strategy, ()).graph, strategy).loss_chunk

        key = "loss", splitting_key(samples, strategy), strategy.recompute, strategy.selective
        return replace(strategy, loss_chunk=self._once(key, make))

    def _canonical(self, samples: int, strategy: Strategy) -> Graph:
        step = lowering.canonicalizing(strategy)
        return self._once(
            ("canonical", samples), lambda: step.apply(self._trace(samples, strategy))
        )

    def _folded(self, samples: int, strategy: Strategy) -> Graph:
        return self._once(
            ("folded", samples, strategy.cuts or ()),
            lambda: apply(self._canonical(samples, strategy), lowering.folding(strategy)),
        )
