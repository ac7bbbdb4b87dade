"""Values that the ranks of cp hold in parts, put together for the comparison."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from shardwright.backends.runtime import zigzag
from shardwright.compiler.check.measure import Whole


def across_positions(parts: Sequence[Whole | None], dim: int | None) -> Whole | None:
    """From each rank of cp. With no dimension, the parts are the terms of a sum, as a loss is."""
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return None
    if len(found) == 1:
        return found[0]
    by_rank = torch.stack([part.values for part in found])
    values = by_rank.sum(0) if dim is None else zigzag.joined(by_rank, dim)
    return replace(max(found, key=lambda part: part.spread), values=values)
