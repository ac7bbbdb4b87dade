"""A layout's chunks: where they are cut, and what each costs for one micro-batch."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from shardwright.backends.launch import ranks_per_node
from shardwright.compiler import lowering
from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.planner.graphs import Graphs, Memo, apply, splitting_key
from shardwright.compiler.planner.orders import chunks_of_stages, defers_weights
from shardwright.compiler.prediction import hardware_of
from shardwright.ir.dispatch import is_dealt_out
from shardwright.ir.footprint import footprints
from shardwright.ir.graph import Block, Graph, Parameter, Phase, Region
from shardwright.ir.strategy import Strategy
from shardwright.passes.pipeline import Pipeline, first_call_of_modules
from shardwright.passes.timing.hardware import Rates
from shardwright.passes.timing.network import Network
from shardwright.passes.timing.operators import region_work


class Price(NamedTuple):
    """Of a call or a chunk, for one micro-batch."""

    seconds: Counter[Phase]
    saved: Counter[Phase]
    message: int = 0
    """The bytes of the gradients that it takes, which came back as they went out."""


@dataclass(frozen=True)
class Cut:
    graph: Graph
    spans: list[range]
    stages: list[tuple[int, ...]]
    """The chunks of each."""
    parameters: list[list[str]]
    """Of each stage."""
    placed: tuple[tuple[range, ...], ...]
    """The calls of each stage."""
    trained: list[int]
    """The elements of each chunk that no other chunk uses, without experts that ep deals out."""


class Chunking:
    def __init__(self, graphs: Graphs, cluster: ClusterConfig) -> None:
        self._graphs, self._rates, self._once = graphs, Rates(hardware_of(cluster)), Memo()

    def cut(self, samples: int, asked: Strategy) -> Cut:
        def make() -> Cut:
            strategy, cuts = self._graphs.cut(samples, asked)
            graph = self._graphs.split(samples, strategy)
            first = self._once(
                ("first", splitting_key(samples, strategy)), lambda: first_call_of_modules(graph)
            )
            if strategy.cuts:
                Pipeline(cuts=cuts).apply(graph)  # It refuses those that name no place.
            starts = sorted(first[module] for module in cuts)
            spans = [range(*ends) for ends in pairwise([0, *starts, len(graph.calls)])]
            used = [{n for i in span for n in graph.calls[i].weights.values()} for span in spans]
            if strategy.mesh.ep > 1:
                dealt_out = self._graphs.trials(samples, strategy, ()).graph.parameters
                graph = replace(graph, parameters=dealt_out)
            users = Counter(name for names in used for name in names)
            own = [[graph.parameters[n] for n in names if users[n] == 1] for names in used]
            stages = chunks_of_stages(*pipeline_key(strategy))
            return Cut(
                graph,
                spans,
                stages,
                [sorted(set().union(*(used[chunk] for chunk in mine))) for mine in stages],
                tuple(tuple(spans[chunk] for chunk in mine) for mine in stages),
                [sum(p.type.numel for p in each if _is_summed_by_all(p)) for each in own],
            )

        return self._once(("cut", splitting_key(samples, asked), pipeline_key(asked)), make)

    def chunks(self, samples: int, strategy: Strategy) -> list[Price]:
        def make() -> list[Price]:
            prices = self.prices(samples, self._graphs.cut(samples, strategy)[0])
            chunks = []
            for span in self.cut(samples, strategy).spans:
                chunks.append(chunk := Price(Counter(), Counter(), prices[span[-1]].message))
                for index in span:
                    chunk.seconds.update(prices[index].seconds)
                    chunk.saved.update(prices[index].saved)
            return chunks

        count = strategy.mesh.size("pp") * strategy.chunks
        return self._once(("chunks", blocks_key(samples, strategy), count), make)

    def prices(self, samples: int, strategy: Strategy) -> list[Price]:
        """Of each call."""

        @cache
        def price(block: Block) -> Price:
            network, found = self.network(strategy), Price(Counter(), Counter())
            for phase, size in footprints(block, strategy.device).items():
                work = region_work(block.phases[phase], network)
                found.seconds.update({phase: work.compute + work.communication})
                # An output may be saved again by the next call.
                found.saved[phase] = sum(s.nbytes for s in set(size.saved) - set(size.outputs))
            gradients = block.phases.get("backward", Region()).inputs
            return found._replace(message=sum(value.type.nbytes for value in gradients))

        def make() -> list[Price]:
            graph = self._graphs.trials(samples, strategy, ()).graph
            chunked = self._graphs.with_loss_chunk(samples, strategy)
            graph = apply(graph, lowering.finishing_blocks(chunked))
            return [price(graph.block_of(call)) for call in graph.calls]

        return self._once(("prices", blocks_key(samples, strategy)), make)

    def network(self, strategy: Strategy) -> Network:
        mesh = strategy.mesh
        return Network(self._rates, mesh, ranks_per_node(mesh, strategy.devices_per_node))


def _is_summed_by_all(parameter: Parameter) -> bool:
    return parameter.role == "trainable" and not is_dealt_out(parameter.type)


def blocks_key(samples: int, strategy: Strategy) -> Hashable:
    """All that differs between the layouts' finished blocks."""
    recomputed = strategy.recompute, strategy.selective
    return splitting_key(samples, strategy), recomputed, defers_weights(strategy.schedule)


def pipeline_key(strategy: Strategy) -> tuple[str, int, int]:
    return strategy.schedule, strategy.mesh.size("pp"), strategy.chunks
