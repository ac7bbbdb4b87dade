"""layout.json: what the runtime needs to allocate, fill and save a rank's tensors."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from shardwright.backends.pytorch.probes import describe_probes
from shardwright.backends.runtime.layout import VERSION
from shardwright.ir.extents import staging
from shardwright.ir.graph import Call, Graph, Parameter
from shardwright.ir.joined import joined_in, label
from shardwright.ir.muon import rounds
from shardwright.ir.program import Bucket, Program, Stage, StartExchange
from shardwright.ir.slots import plan_slots
from shardwright.ir.strategy import DTYPES
from shardwright.ir.types import COPY, Shard


def describe_layout(
    program: Program, vocab: int, starting: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """`starting` has, for each parameter, its other names and where its first values come from."""
    graph = program.graph
    holders: dict[str, list[int]] = {}
    for index, stage in enumerate(program.stages):
        for bucket in stage.buckets:
            holders.setdefault(bucket.name, []).append(index)
    groups = {b.experts: b.group for stage in program.stages for b in stage.buckets if b.group}
    calls = {call.name: call for call in graph.calls}
    joined_by_block = {name: joined_in(block) for name, block in graph.blocks.items()}

    def describe(bucket: Bucket, index: int) -> dict[str, Any]:
        call = calls.get(bucket.beside or bucket.name)
        # A pool keeps the keys of its calls apart by their names.
        served = _served(program, bucket, index)
        users = {"": call} if call else {f"{each.name}:": each for each in served}
        local = {n: at + key for at, each in users.items() for key, n in each.weights.items()}
        joined = {
            at + label(keys): [at + key for key in keys]
            for at, each in users.items()
            for keys in joined_by_block[each.block]
            if _holds(bucket, each, keys)
        }
        is_tied = any(graph.parameters[name].role != "buffer" for name in bucket.parameters)
        return {
            "name": bucket.name,
            "beside": bucket.beside,
            "zero": bucket.zero,
            "params": bucket.params,
            "optimizer": bucket.optimizer,
            "reduce": _dtype_name(DTYPES[bucket.reduce]),
            "tensors": {local.get(name, name): name for name in bucket.parameters},
            "joined": joined,
            **({"experts": True} if bucket.experts else {}),
            **({"serves": [each.name for each in served]} if served else {}),
            "scalars": dict(call.scalars) if call else {},
            "stages": holders[bucket.name] if is_tied else [index],
        }

    return {
        "version": VERSION,
        "mesh": graph.mesh.axes,
        **({"ep": graph.mesh.ep} if graph.mesh.ep > 1 else {}),
        "zero_group": groups.get(False),
        **({"expert_zero_group": groups[True]} if True in groups else {}),
        "staging": asdict(staging(program)),
        "micro_batches": program.micro_batches,
        "vocab": vocab,
        "parameters": {
            name: {**_entry(p), **starting[name]} for name, p in graph.parameters.items()
        },
        "stages": [
            {
                "peers": sorted({i.peer for i in stage.step if isinstance(i, StartExchange)}),
                "buckets": [describe(bucket, index) for bucket in stage.buckets],
                **_describe_muon(program.graph, stage),
            }
            for index, stage in enumerate(program.stages)
        ],
        **describe_probes(program, starting),
    }


def _describe_muon(graph: Graph, stage: Stage) -> dict[str, Any]:
    """Each round's lines, and each rank's lot: names, with places in their stacks."""
    described = [
        {
            "lines": [f"{'tp' if x.axis == 'tp' else 'data'} {x.holds}" for x in each.lines],
            "lots": [[matrix[:2] for matrix in lot] for lot in each.lots],
        }
        for each in rounds(graph, stage)
    ]
    return {"muon": described} if described else {}


def _served(program: Program, bucket: Bucket, stage: int) -> list[Call]:
    """The calls that have vectors in a pool."""
    if not bucket.is_pool:
        return []
    chunks, held = program.stages[stage].chunks, set(bucket.parameters)
    calls = (call for call in program.graph.calls if call.chunk in chunks)
    return [call for call in calls if not held.isdisjoint(call.weights.values())]


def _holds(bucket: Bucket, call: Call, keys: tuple[str, ...]) -> bool:
    return call.weights[keys[0]] in bucket.parameters


def describe_slots(program: Program, index: int) -> dict[str, Any]:
    slots = plan_slots(program, index)
    described: dict[str, Any] = {"bytes": slots.nbytes, "weights": {}, "grads": {}}
    for (kind, bucket), offset in slots.offsets.items():
        described[kind][bucket] = offset
    return described | {"lingering": list(slots.lingering)}


def _entry(parameter: Parameter) -> dict[str, Any]:
    placements = parameter.type.placements
    return {
        "shape": parameter.type.global_shape,
        "dtype": _dtype_name(parameter.type.dtype),
        "role": parameter.role,
        "shards": {
            axis: {"dim": placement.dim, **asdict(placement.tiling)}
            for axis, placement in placements
            if isinstance(placement, Shard)
        },
        "copies": [axis for axis, placement in placements if placement is COPY],
        **({"muon": True} if parameter.muon_steps else {}),
    }


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
