"""manifest.json: the plan, for people and scripts."""

import math
from dataclasses import asdict
from typing import Any

from shardwright.compiler.config import Config
from shardwright.compiler.lowering import Lowered
from shardwright.compiler.strategy import parallel_settings
from shardwright.ir.program import Program, Stage
from shardwright.passes.costs import matmul_flops

VERSION = 1


def describe_program(lowered: Lowered, config: Config) -> dict[str, Any]:
    program = lowered.program
    parameters = (p for p in program.graph.parameters.values() if p.role != "buffer")
    return {
        "version": VERSION,
        "world_size": program.graph.mesh.world_size,
        "parameters": sum(math.prod(parameter.type.global_shape) for parameter in parameters),
        "parallel": asdict(config.parallel) | parallel_settings(lowered.strategy),
        "micro_batches": program.micro_batches,
        "stages": [_describe_stage(program, stage) for stage in program.stages],
    }


def _describe_stage(program: Program, stage: Stage) -> dict[str, Any]:
    graph = program.graph
    calls = [call for call in graph.calls if call.chunk in stage.chunks]
    owners = {0: 1, 1: 1, 2: 1, 3: graph.mesh.size("dp")}
    parameter_bytes = sum(
        graph.parameters[name].type.nbytes // owners[bucket.zero]
        for bucket in stage.buckets
        for name in bucket.parameters
        if graph.parameters[name].role != "buffer"
    )
    flops = {name: sum(map(matmul_flops, b.forward.ops)) for name, b in graph.blocks.items()}
    return {
        "calls": [call.name for call in calls],
        "parameter_bytes": parameter_bytes,
        "forward_flops": sum(flops[call.block] for call in calls),
    }
