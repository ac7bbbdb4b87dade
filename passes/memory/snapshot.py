"""The copy of the model state, in host memory, from which a rank saves in the background."""

from collections import defaultdict

import torch

from shardwright.ir.extents import ALIGNMENT, LARGEST_PAGE, extent, offloaded
from shardwright.ir.muon import moment_elements
from shardwright.ir.program import Program, Stage, has_gradients

_FP32 = torch.float32.itemsize


def snapshot_bytes(program: Program, stage: Stage, moments: int) -> int:
    """The most on any rank. Offloaded state is saved from where it lies, and has no copy."""
    graph, tiers = program.graph, offloaded(program)
    if tiers.optimizer != "none" or tiers.params != "none":
        return 0
    names = [{bucket.name for bucket in each.buckets} for each in program.stages]
    held: dict[tuple[int, tuple[int, ...], bool], list[tuple[int, int]]] = defaultdict(list)
    for bucket in (each for each in stage.buckets if has_gradients(graph, each)):
        size, parameters = extent(graph, bucket), map(graph.parameters.get, bucket.parameters)
        largest = max((p.type.numel for p in parameters if p and p.role != "buffer"), default=0)
        holders = (index for index, held_there in enumerate(names) if bucket.name in held_there)
        elements = size.slice + moment_elements(graph, bucket, moments)
        replicas = bucket.holders(graph.mesh) // size.owners, tuple(holders), bucket.experts
        held[replicas].append((elements, min(largest + ALIGNMENT, size.slice, LARGEST_PAGE)))

    # Replicas divide their pieces, evenly but for one. With tp, the unsplit ones are a second lot.
    lots, copied = min(2, graph.mesh.size("tp")), 0
    for (copies, stages, _), buckets in held.items():
        total, piece = sum(each for each, _ in buckets), max(each for _, each in buckets)
        copied += min(total, -(-total // (copies * len(stages))) + lots * piece)
    used = {graph.parameters[name] for bucket in stage.buckets for name in bucket.parameters}
    buffers = (p.type.nbytes + _FP32 * ALIGNMENT for p in used if p.role == "buffer")
    return _FP32 * copied + sum(buffers)
