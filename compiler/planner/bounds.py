"""The least time and memory that a layout can take, without making its program.

The prices and sizes are those of the cost model and the memory plan. A bound only leaves out.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.planner.chunks import Chunking, blocks_key, pipeline_key
from shardwright.compiler.planner.graphs import Graphs, Memo
from shardwright.compiler.planner.limits import Limit
from shardwright.compiler.planner.orders import (
    defers_weights,
    enough_micro_batches,
    fullest_moments,
)
from shardwright.ir.dispatch import is_dealt_out
from shardwright.ir.program import Bucket
from shardwright.ir.strategy import DTYPES, Strategy
from shardwright.passes.expert_parallel.buckets import for_experts
from shardwright.passes.memory.resting import model_state
from shardwright.passes.memory.usage import Usage
from shardwright.passes.schedule.orders import SENDS_AHEAD
from shardwright.passes.timing.network import Group, Network

_MOSTLY = 0.9
"""Of a stage's gradients. Vectors with no matrix beside them stay whole under ZeRO-2 and 3."""


class Bounds:
    def __init__(self, graphs: Graphs, cluster: ClusterConfig, limit: Limit) -> None:
        self._chunking, self._limit, self._once = Chunking(graphs, cluster), limit, Memo()

    def if_balanced(self, samples: int, strategy: Strategy) -> float:
        """Seconds of work for the average stage, which needs no cuts."""
        plain = replace(strategy, schedule="1f1b", chunks=1)
        work = self._once(
            ("total", blocks_key(samples, plain)),
            lambda: sum(price.seconds.total() for price in self._chunking.prices(samples, plain)),
        )
        return work * strategy.micro_batches / strategy.mesh.size("pp")

    def excess(self, samples: int, strategy: Strategy) -> int:
        """Of the model's state and the waiting activations, over the limit."""
        if strategy.auto_recompute:
            strategy = replace(strategy, recompute="full")
        state = self._state(samples, strategy)
        devices, hosts = [each.device for each in state], [each.host for each in state]
        if (excess := self._limit.excess(devices, hosts, strategy)) > 0:
            return excess
        return self._limit.excess(self._peaks(samples, strategy), hosts, strategy)

    def seconds(self, samples: int, strategy: Strategy) -> float:
        """Of the busiest stage, with its wait for the first micro-batch and for its gradients."""
        cut, chunks = (
            self._chunking.cut(samples, strategy),
            self._chunking.chunks(samples, strategy),
        )
        fills = [0.0, *accumulate(chunk.seconds["forward"] for chunk in chunks)]
        drains = [0.0, *accumulate(chunk.seconds["backward"] for chunk in chunks)]
        ends, count = [], strategy.micro_batches
        paces = self._busy(samples, strategy), self._reducing_each_time(samples, strategy)
        for mine, busy, reducing in zip(cut.stages, *paces, strict=True):
            first = mine[0]
            drain = 0.0 if defers_weights(strategy.schedule) else drains[first]
            unhidden = self._reducing(strategy, cut.trained[first]) - busy
            summing = self._summing_groups(strategy, sum(cut.trained[chunk] for chunk in mine))
            end = max(count * busy + max(0, unhidden), count * reducing) + summing
            ends.append(fills[first] + max(end, count * busy + drain))
        return max(ends)

    def pace(self, samples: int, strategy: Strategy) -> float:
        """The seconds that one more micro-batch adds to a full pipeline."""
        return max(*self._busy(samples, strategy), *self._reducing_each_time(samples, strategy))

    def _busy(self, samples: int, strategy: Strategy) -> list[float]:
        """For each stage, a micro-batch's runs and messages. Two that cross share an exchange."""

        def make() -> list[float]:
            stages, chunks = (
                self._chunking.cut(samples, strategy).stages,
                self._chunking.chunks(samples, strategy),
            )
            busy = [float(sum(chunks[c].seconds.total() for c in mine)) for mine in stages]
            places = sorted((chunk, stage) for stage, mine in enumerate(stages) for chunk in mine)
            network = self._chunking.network(strategy)
            slices = 1 if strategy.sequence else strategy.mesh.size("tp")
            for (chunk, sender), (_, receiver) in pairwise(places):
                if sender != receiver and strategy.schedule not in SENDS_AHEAD:
                    seconds = network.between((sender, receiver), chunks[chunk].message / slices)
                    busy[sender] += seconds
                    busy[receiver] += seconds
            return busy

        key = "busy", blocks_key(samples, strategy), strategy.mesh, pipeline_key(strategy)
        return self._once(key, make)

    def _reducing_each_time(self, samples: int, strategy: Strategy) -> list[float]:
        cut, shares = (
            self._chunking.cut(samples, strategy),
            self._stepwise_shares(samples, strategy),
        )
        return [
            share and share * self._reducing(strategy, sum(cut.trained[chunk] for chunk in mine))
            for mine, share in zip(cut.stages, shares, strict=True)
        ]

    def _reducing(self, strategy: Strategy, elements: int) -> float:
        network, dp = self._along_dp(strategy)
        nbytes = elements * DTYPES[strategy.reduce_precision].itemsize
        group = Group(strategy.zero_group or dp.size, dp.stride)
        return network.collective("reduce_scatter", nbytes, group)

    def _along_dp(self, strategy: Strategy) -> tuple[Network, Group]:
        def make() -> tuple[Network, Group]:
            network = self._chunking.network(strategy)
            return network, network.along(strategy.mesh.data_axis)

        return self._once(("dp", strategy.mesh), make)

    def _summing_groups(self, strategy: Strategy, elements: int) -> float:
        """The ZeRO groups add up their slices after the last backward, under no compute."""
        if not (strategy.zero and (size := strategy.zero_group)):
            return 0.0
        network, dp = self._along_dp(strategy)
        replicas = Group(dp.size // size, dp.stride * size)
        return network.collective("all_reduce", DTYPES["fp32"].itemsize * elements / size, replicas)

    def _stepwise_shares(self, samples: int, strategy: Strategy) -> list[float]:
        """For each stage, the share of its gradients that is reduced for every micro-batch."""
        stages = strategy.mesh.size("pp")
        if strategy.zero < 2 or strategy.zero_stages or strategy.keep_whole is not None:
            return [0.0] * stages
        if strategy.budget is None or strategy.budget_is_implied:
            return [_MOSTLY] * stages
        # What a budget leaves is spent on keeping gradients whole, so only the rest is.
        least = replace(strategy, recompute="full") if strategy.auto_recompute else strategy
        whole, sharded = (self._peaks(samples, replace(least, zero=zero)) for zero in (1, 3))
        return [
            _MOSTLY * min(1, max(0, most - strategy.budget) / max(1, most - fewest))
            for most, fewest in zip(whole, sharded, strict=True)
        ]

    def _peaks(self, samples: int, strategy: Strategy) -> list[int]:
        count = enough_micro_batches(strategy)

        def waiting() -> list[int]:
            chunks = self._chunking.chunks(samples, strategy)
            return [
                max(sum(n * chunks[c].saved[phase] for (phase, c), n in held) for held in moments)
                for moments in fullest_moments(*pipeline_key(strategy), count)
            ]

        resting = [usage.device for usage in self._state(samples, strategy)]
        if strategy.offload.activations != "none":
            return resting
        key = "waiting", blocks_key(samples, strategy), pipeline_key(strategy), count
        return [a + b for a, b in zip(resting, self._once(key, waiting), strict=True)]

    def _state(self, samples: int, strategy: Strategy) -> list[Usage]:
        cut, offload = self._chunking.cut(samples, strategy), strategy.offload
        zero = max([strategy.zero, *strategy.zero_stages.values()])
        model = Bucket("", (), zero, None, strategy.zero_group, offload.params, offload.optimizer)
        graph = replace(cut.graph, mesh=strategy.mesh)

        moments = 1 if strategy.muon else strategy.moments  # AdamW's second may be on any rank.

        def of_stage(names: Sequence[str]) -> Usage:
            held = Counter[str]()
            stored = map(graph.parameters.__getitem__, names)
            kinds = {p.name: (is_dealt_out(p.type), p.type.dtype, p.role) for p in stored}
            for kind in set(kinds.values()):
                alike = tuple(name for name in names if kinds[name] == kind)
                bucket = for_experts(model, graph.mesh) if kind[0] else model
                held += model_state(graph, replace(bucket, parameters=alike), moments)
            return Usage(**held)

        key = "state", strategy.mesh, len(graph.calls), cut.placed, model
        return self._once(key, lambda: list(map(of_stage, cut.parameters)))
