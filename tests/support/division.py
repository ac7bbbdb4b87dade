"""How much of a compiled model's layers is divided by tensor parallelism, read from its IR."""

from dataclasses import dataclass

from shardwright.ir.operators import COLLECTIVES
from shardwright.ir.types import Shard
from shardwright.passes.costs import matmul_flops


@dataclass
class Division:
    split: list
    """The layers' matmuls of which each rank does a part."""
    whole: list
    share: float
    """Of the undivided model's FLOPs."""
    collectives: list
    """The kinds in the forward of the layer that has the most."""


def layer_division(compiled):
    graph = dict(compiled.lowered.history)["tensor"]
    calls = [call for call in graph.calls if call.layer] or graph.calls
    layers = [graph.block_of(call).forward.ops for call in calls]
    matmuls = [op for ops in layers for op in ops if matmul_flops(op)]
    split = [op for op in matmuls if any(_is_shard(value) for value in op.operands)]
    whole = [op for op in matmuls if op not in split]
    divided = graph.mesh.size("tp") * sum(map(matmul_flops, split))
    share = divided / (divided + sum(map(matmul_flops, whole)) or 1)
    collectives = ([op.kind for op in ops if op.kind in COLLECTIVES] for ops in layers)
    return Division(split, whole, share, max(collectives, key=len))


def _is_shard(value):
    return isinstance(value.type.placement("tp"), Shard)
