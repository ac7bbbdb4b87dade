"""The time that Muon adds to an update, besides its collectives."""

from shardwright.ir import muon
from shardwright.ir.graph import Graph
from shardwright.ir.program import Stage
from shardwright.passes.timing.network import Network
from shardwright.passes.timing.operators import Work

_FP32 = 4
_PASSES = 10
"""Over the owned elements, beyond AdamW's: a direction is made, written, packed and replaced."""
_OPERATORS, _IN_A_STEP = 12, 3


def orthogonalising(graph: Graph, stage: Stage, network: Network) -> Work:
    """A round lasts as long as its costliest lot."""
    rates, rounds = network.rates, muon.rounds(graph, stage)

    def seconds(matrix: muon.Matrix) -> float:
        launches = (_OPERATORS + _IN_A_STEP * matrix.steps) * rates.latency("operator")
        return launches + rates.computing(matrix.flops, muon.DTYPE)

    iterating = sum(max(sum(map(seconds, lot)) for lot in each.lots) for each in rounds)
    owned = _FP32 * muon.owned_elements(graph, stage)
    tier = next((b.optimizer for b in stage.buckets if b.optimizer != "none"), None)
    if not (tier and owned):
        return Work(iterating + rates.moving(_PASSES * owned, "memory"))
    passing = rates.moving(_PASSES * owned * network.ranks_per_node, "host_memory")
    paging = network.on_disk(2 * owned) if tier == "nvme" else 0.0
    return Work(iterating + passing, {"offload": network.to_tier("cpu", 2 * owned) + paging})
