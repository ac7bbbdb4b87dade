"""The cost model's figures for a compiled program, as the manifest holds them."""

import math
from dataclasses import asdict, fields, replace
from typing import Any

from shardwright.backends.launch.job import ranks_per_node
from shardwright.backends.runtime import heap
from shardwright.compiler.budget.heap import needs_tight_heap
from shardwright.compiler.config import Config
from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.outlay import Outlay
from shardwright.compiler.step_text import tokens_in_sample
from shardwright.ir.program import Program
from shardwright.ir.strategy import Strategy
from shardwright.passes.memory import plan_memory
from shardwright.passes.timing import Hardware, Prediction, predict


def hardware_of(cluster: ClusterConfig) -> Hardware:
    return Hardware(**{each.name: getattr(cluster, each.name) for each in fields(Hardware)})


def as_used(cluster: ClusterConfig, strategy: Strategy) -> ClusterConfig:
    """With the rate of fp32 matmuls that this strategy gets."""
    has_tf32 = strategy.tf32 and cluster.tf32_tflops
    return replace(cluster, fp32_tflops=cluster.tf32_tflops) if has_tf32 else cluster


def predict_step(program: Program, strategy: Strategy, cluster: ClusterConfig) -> Prediction:
    return predict(
        program,
        hardware_of(as_used(cluster, strategy)),
        device=strategy.device,
        ranks_per_node=ranks_per_node(strategy.mesh, strategy.devices_per_node),
        moments=strategy.moments,
        paged_from=_paged_from(program, strategy) if cluster.allocation_gb_s else math.inf,
    )


def _paged_from(program: Program, strategy: Strategy) -> int:
    """The size from which a CPU run's tensors do not reuse the heap's pages."""
    plans = plan_memory(program, strategy.device, strategy.moments, strategy.background_saves)
    return heap.LARGE if needs_tight_heap(strategy, plans) else heap.NEVER_IN_THE_HEAP


def describe_prediction(
    program: Program, prediction: Prediction, config: Config, model_flops: int
) -> dict[str, Any]:
    """A figure is None where it would rest on a speed or a price that nobody has given."""
    cluster, train, mesh = config.cluster, config.train, program.graph.mesh
    described = {
        "step_seconds": None,
        "bubble": round(prediction.bubble, 6),
        **dict.fromkeys(["exposed_communication_seconds", "exposed_by_axis", "tokens_per_second"]),
        **dict.fromkeys(["tflops_per_device", "utilisation", "run"]),
        "price": cluster.price,
        "unknown": [f"cluster.{key}" for key in prediction.unknown],
    }
    if prediction.unknown:
        return described
    seconds = prediction.step_seconds
    tokens = program.samples(train.micro_batch) * tokens_in_sample(config.model.task, train.seq_len)
    tflops = model_flops / 1e12 / seconds / mesh.world_size
    run = Outlay.of(train.steps * tokens, tokens / seconds, mesh.world_size, cluster.price)
    return described | {
        "step_seconds": seconds,
        "exposed_communication_seconds": prediction.exposed_seconds,
        "exposed_by_axis": prediction.exposed_by_axis,
        "tokens_per_second": tokens / seconds,
        "tflops_per_device": tflops,
        "utilisation": tflops / cluster.peak_tflops if cluster.peak_tflops else None,
        "run": None if train.epochs else asdict(run),
    }
