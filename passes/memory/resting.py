"""What a rank holds all through a step: its model state, tables, tokens and staging buffers."""

from collections import Counter

import torch

from shardwright.ir.extents import DISK_BLOCK, Staging, extent, offloaded
from shardwright.ir.footprint import constants_bytes
from shardwright.ir.graph import Graph
from shardwright.ir.muon import moment_elements
from shardwright.ir.program import Bucket, Program, Stage, has_gradients
from shardwright.ir.strategy import DeviceKind
from shardwright.passes.memory.usage import Usage, kind_on

_FP32 = torch.float32.itemsize


def resting_usage(
    program: Program, stage: Stage, staging: Staging, device: DeviceKind, moments: int
) -> Usage:
    graph = program.graph
    held: Counter[str] = Counter()
    for bucket in stage.buckets:
        held += model_state(graph, bucket, moments)
    parameters = {graph.parameters[name] for b in stage.buckets for name in b.parameters}
    held["parameters"] += sum(p.type.nbytes for p in parameters if p.role == "buffer")

    chunks = stage.chunks
    blocks = {graph.block_of(call) for call in graph.calls if call.chunk in chunks}
    if any(op.kind == "constant" for block in blocks for op in block.ops()):
        held["activations"] += constants_bytes(graph, device)
    held["activations"] += batch_bytes(program)

    spare = "nvme" in vars(offloaded(program)).values()
    buffer = _FP32 * staging.page + 3 * DISK_BLOCK
    held["host"] += (staging.lanes * staging.buffers + spare) * buffer
    held["communication"] += staging.lanes * staging.device_buffers * _FP32 * staging.page
    return Usage(**held)


def batch_bytes(program: Program) -> int:
    ops = (op for block in program.graph.blocks.values() for op in block.forward.ops)
    fields = {op.args[0]: op.result.type.nbytes for op in ops if op.kind == "batch"}
    if "documents" in fields:  # They come with the positions, whether those are read or not.
        fields.setdefault("positions", fields["documents"])
    return sum(fields.values()) * program.micro_batches


def model_state(graph: Graph, bucket: Bucket, moments: int) -> Counter[str]:
    """On the first rank of a ZeRO group."""
    size, held = extent(graph, bucket), Counter[str]()
    weights = size.slice if bucket.transient_weights else size.whole
    held[kind_on(bucket.params, "parameters")] += weights * size.dtype.itemsize
    if not has_gradients(graph, bucket):
        return held

    has_masters = size.dtype != torch.float32 or bucket.params == "none" != bucket.optimizer
    state = has_masters * size.slice + moment_elements(graph, bucket, moments)
    held[kind_on(bucket.optimizer, "optimizer")] += state * _FP32
    gradients = size.slice if bucket.transient_grads else size.whole
    held[kind_on(bucket.optimizer, "gradients")] += gradients * _FP32
    return held
