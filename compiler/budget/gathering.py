"""Spending spare memory on fewer collectives.

Weights that stay gathered through a step are ZeRO-2's, and gradients that are reduced once at its
end are ZeRO-1's. So both are had by lowering the stage of some modules.
"""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.compiler.budget.trials import Trials
from shardwright.ir import paths
from shardwright.ir.graph import Call, Graph
from shardwright.ir.joined import joined_in
from shardwright.ir.strategy import Strategy
from shardwright.passes.zero.packing import stated_module


def keep_gathered(trials: Trials, strategy: Strategy) -> Strategy:
    """Lower as many modules as the budget allows. Those with a stage of their own keep it."""
    # Each stage down saves more traffic for its bytes than the next one does.
    stages = []
    if strategy.zero == 3 and strategy.offload.params == "none":
        stages.append(2)
    if (stages or strategy.zero == 2) and strategy.offload.optimizer == "none":
        stages += [1] if strategy.micro_batches > 1 else []
    if not stages or strategy.mesh.data_ranks == 1:
        return strategy

    modules = [_modules(trials.graph, calls, strategy) for calls in trials.calls_by_stage(strategy)]

    def lowered(lists: Sequence[Sequence[str]], counts: Sequence[int]) -> Strategy:
        chosen = dict(strategy.zero_stages)
        for names, count in zip(lists, counts, strict=True):
            chosen |= [(name, zero) for zero in stages for name in names][:count]
        return replace(strategy, zero_stages=chosen)

    everything = lowered(modules, [len(stages) * len(names) for names in modules])
    if trials.fits(everything):
        return everything
    # A tied module would tie the searches of its stages together, so it stays as it is.
    own = [[m for m in names if sum(m in other for other in modules) == 1] for names in modules]
    too_many = [len(stages) * len(names) + 1 for names in own]
    counts = trials.bisect(lambda counts: lowered(own, counts), [0] * len(own), too_many)
    found = lowered(own, counts)
    return found if trials.fits(found) else strategy


def _modules(graph: Graph, calls: Sequence[Call], strategy: Strategy) -> list[str]:
    """The layers and other owners of parameters, last first.

    The last layer's weights and gradients are on the device at the peak anyway.
    """
    around_layers = {p for c in graph.calls if c.layer for p in paths.prefixes(c.module)} | {""}
    found: dict[str, None] = {}
    for call in reversed(calls):
        joined = {key for keys in joined_in(graph.block_of(call)) for key in keys}
        for key, name in call.weights.items():
            owner, parameter = name.rpartition(".")[0], graph.parameters[name]
            stays_whole = len(parameter.type.shape) < 2 and strategy.keep_whole is None
            if parameter.role == "buffer" or stays_whole:
                continue
            if call.layer and paths.is_within(name, call.module):
                found[call.module] = None
            elif owner not in around_layers and key not in joined:  # Those share a bucket.
                found[owner] = None
    return [module for module in found if stated_module(module, strategy.zero_stages) is None]
