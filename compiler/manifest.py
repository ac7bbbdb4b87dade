"""manifest.json: the plan, for people and scripts."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from shardwright.compiler.budget.trials import fullest_node
from shardwright.compiler.config import Config
from shardwright.compiler.config.sizes import parse_size
from shardwright.compiler.lowering import Lowered
from shardwright.compiler.machine import device_memory
from shardwright.compiler.plan_text import describe_moment, timeline_path
from shardwright.compiler.prediction import describe_prediction, predict_step
from shardwright.compiler.strategy import parallel_settings
from shardwright.ir.dispatch import planned_load
from shardwright.ir.extents import extent
from shardwright.ir.program import Program
from shardwright.ir.syncs import sync_reasons
from shardwright.passes.costs import matmul_flops
from shardwright.passes.memory import StagePlan
from shardwright.passes.timing import Prediction
from shardwright.passes.training_work import training_work

VERSION = 1


def describe_program(
    lowered: Lowered, config: Config, prediction: Prediction | None = None
) -> dict[str, Any]:
    prediction = prediction or predict_step(lowered.program, lowered.strategy, config.cluster)
    program, capacity = lowered.program, device_memory(config.cluster)
    elements = Counter[str]()
    for parameter in program.graph.parameters.values():
        elements[parameter.role] += math.prod(parameter.type.global_shape)
    flops = _model_flops(lowered, config)
    return {
        "version": VERSION,
        "world_size": program.graph.mesh.world_size,
        "parameters": elements["trainable"] + elements["frozen"],
        "trained_parameters": elements["trainable"],
        "parallel": asdict(config.parallel) | parallel_settings(lowered.strategy),
        "micro_batches": program.micro_batches,
        "model_flops": flops,
        "device": lowered.strategy.device,
        "device_memory": capacity,
        "fits": capacity is None or demand(lowered, config) <= capacity,
        **({"expert_load": load} if (load := planned_load(program.graph)) else {}),
        "predicted": describe_prediction(program, prediction, config, flops),
        "stages": [_describe_stage(program, *each) for each in enumerate(lowered.memory)],
    }


def _model_flops(lowered: Lowered, config: Config) -> int:
    """A step's matmuls in the plain model."""
    flops, program = training_work(lowered.history["canonicalize"], matmul_flops), lowered.program
    return sum(flops) * program.micro_batches * dict(program.graph.mesh.axes)["dp"]


def demand(lowered: Lowered, config: Config) -> int:
    """The bytes to set against the device's. This machine's RAM serves all its ranks and tiers."""
    if lowered.strategy.device == "cpu" and config.cluster.device_memory is None:
        return fullest_node([plan.resident for plan in lowered.memory], lowered.strategy)
    reserved = parse_size(config.cluster.reserved_memory) if config.cluster.reserved_memory else 0
    return reserved + max(plan.peak.device for plan in lowered.memory)


def _describe_stage(program: Program, index: int, plan: StagePlan) -> dict[str, Any]:
    graph, stage = program.graph, program.stages[index]
    calls = [call for call in graph.calls if call.chunk in stage.chunks]
    parameter_bytes = sum(
        graph.parameters[name].type.nbytes // ranks
        for bucket in stage.buckets
        for ranks in [extent(graph, bucket).owners if bucket.transient_weights else 1]
        for name in bucket.parameters
        if graph.parameters[name].role != "buffer"
    )
    flops = {name: sum(map(matmul_flops, b.forward.ops)) for name, b in graph.blocks.items()}
    return {
        "calls": [call.name for call in calls],
        "parameter_bytes": parameter_bytes,
        "forward_flops": sum(flops[call.block] for call in calls),
        **describe_memory(plan),
        "peak_at": describe_moment(graph, plan.peak_at),
        "timeline": timeline_path(index),
        "syncs": sync_reasons(stage, graph),
    }


def describe_memory(plan: StagePlan) -> dict[str, Any]:
    return {
        "peak_bytes": plan.peak.device,
        "memory": plan.peak._asdict(),
        "host_bytes": plan.host,
        "snapshot_bytes": plan.snapshot,
        "disk_bytes": plan.disk,
        "resident_bytes": plan.resident,
    }
