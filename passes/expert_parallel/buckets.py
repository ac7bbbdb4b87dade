"""What ZeRO's settings come to for experts, which only some data-parallel ranks hold."""

import math
from dataclasses import replace

from shardwright.ir.program import Bucket
from shardwright.ir.strategy import EXPERT_DP, Mesh


def for_experts(model: Bucket, mesh: Mesh) -> Bucket:
    """They are sliced among those ranks of a ZeRO group that hold the same ones."""
    holders, group = mesh.size(EXPERT_DP), model.group or mesh.data_ranks
    along_cp = math.gcd(group, mesh.size("cp"))
    owners = group // math.gcd(group // along_cp, mesh.ep)
    return replace(
        model,
        experts=True,
        zero=model.zero if owners > 1 else 0,
        group=owners if owners < holders else None,
        reduce=model.reduce if holders > 1 else "fp32",
    )
