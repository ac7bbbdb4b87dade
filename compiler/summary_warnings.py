"""What a summary warns of: settings that do nothing, and plans that look unintended."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from shardwright.backends.launch import Job
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.compiler.cluster import job_warnings
from shardwright.compiler.config.keys import default_of
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.driver import CompiledProgram
from shardwright.compiler.manifest import demand
from shardwright.ir import operators
from shardwright.ir.extents import offloaded
from shardwright.ir.graph import Graph, Op
from shardwright.passes.costs import matmul_flops
from shardwright.passes.tensor.user_rules import find_rule

_NOTABLE_SHARE = 0.05
_TAKE_LITTLE = ("merge_cross_entropy", "count_choices")
"""The compiler's own operators on a few numbers for each token."""


def find_warnings(compiled: CompiledProgram) -> Iterator[str]:
    config, model, strategy = compiled.config, compiled.model, compiled.lowered.strategy
    ranks, gpus = strategy.mesh.world_size, torch.cuda.device_count()
    yield from model.warnings
    yield from compiled.data.warnings
    yield from job_warnings(Job.of(model.name, strategy))
    if config.train.epochs and config.train.steps != default_of("train.steps"):
        yield "train.steps has no effect, as train.epochs takes its place"
    if config.launch.slurm.time and "SIGUSR1" not in config.faults.stop_signals:
        yield "without SIGUSR1 in faults.stop_signals, a Slurm job does not stop before its limit"
    if model.pretrained and not (config.data.path or config.data.dataset):
        yield "a pretrained model is trained on the built-in text; set data.path to use your own"
    if "sample" in compiled.data.entry:
        if config.train.seq_len != default_of("train.seq_len"):
            yield "train.seq_len has no effect, as the dataset's items give the shapes"
    elif model.max_positions and config.train.seq_len > model.max_positions:
        yield f"train.seq_len is above the model's {model.max_positions} positions"
    if model.new_head:
        names = describe_calls(model.new_head)
        yield f"the pretrained model has no weights that fit {names}, so these start fresh"
    if model.unseeded:
        yield f"train.seed does not change the starting values of {describe_calls(model.unseeded)}"
    if strategy.zero and strategy.mesh.data_ranks == 1:
        yield f"ZeRO-{strategy.zero} saves nothing with parallel.dp=1"
    if strategy.tf32 and strategy.device == "cpu":
        yield "backend.tf32 changes nothing on the CPU"
    if strategy.device == "cuda" and strategy.precision == "fp32" and not strategy.tf32:
        yield "fp32 is several times slower on GPUs than train.precision=bf16"
    if strategy.reduce_precision != "fp32" and strategy.mesh.data_ranks == 1:
        yield "train.reduce_precision changes nothing with parallel.dp=1"
    if strategy.offload.activations != offloaded(compiled.lowered.program).activations:
        yield "no activations are offloaded: each is needed again right after it is saved"
    if not compiled.manifest["fits"]:
        needed, has = (
            format_size(demand(compiled.lowered, config)),
            compiled.manifest["device_memory"],
        )
        if strategy.device == "cpu" and config.cluster.device_memory is None:
            yield f"a run on the CPU needs {needed}, but this machine has {format_size(has)}"
        else:
            yield (
                f"a rank needs {needed}, but a device has {format_size(has)}; "
                "with memory.budget set, the compiler says which settings fit"
            )
    moves_ahead = strategy.offload.params != "none" or strategy.offload.activations != "none"
    if strategy.prefetch > 1 and strategy.mesh.data_ranks == 1 and not moves_ahead:
        yield "parallel.prefetch changes nothing, as nothing is gathered or loaded"
    if strategy.expert_load and strategy.mesh.ep == 1:
        yield "memory.expert_load changes nothing with parallel.ep=1"
    if config.backend.compile and strategy.mesh.ep > 1:
        yield "layers with experts run without torch.compile: with ep, their rows vary in number"
    if strategy.muon and not config.optimizer.momentum:
        yield "Muon runs with optimizer.momentum=0; left out, it would be 0.95"
    if strategy.zero_group == 1:
        yield f"ZeRO-{strategy.zero} saves nothing in groups of 1"
    if (devices := config.cluster.devices or gpus) > ranks:
        yield f"the layout uses {ranks} of {devices} devices"
    if strategy.mesh.size("pp") > strategy.micro_batches:
        yield "with fewer micro-batches than stages, stages mostly wait; raise train.global_batch"
    if strategy.mesh.size("tp") > 1:
        yield from _tensor_warnings(compiled.lowered.history["tensor"], "tp", strategy.rules)


def _tensor_warnings(graph: Graph, axis: str, rules: Mapping[str, str]) -> Iterator[str]:
    """What runs whole on every rank, and what that costs."""
    total, repeated = 0, Counter[Op]()
    gathered: Counter[str] = Counter()
    for name, calls in Counter(call.block for call in graph.calls).items():
        body = graph.blocks[name].forward
        users = body.users()
        for op in body.ops:
            total += calls * matmul_flops(op)
            if not _is_split(op, axis):
                repeated[op] = calls * matmul_flops(op)
            if op.kind == "all_gather":
                for user in users[op.result]:
                    if not _is_split(user, axis) and user.kind not in _TAKE_LITTLE:
                        gathered[_describe(user, rules)] += calls * op.result.type.nbytes
    if repeated.total() > _NOTABLE_SHARE * total:
        share, ((largest, _),) = math.floor(100 * repeated.total() / total), repeated.most_common(1)
        yield (
            f"{share}% of a rank's matmul work is not split over {axis}; "
            f"most of all, {_describe(largest, rules)} runs whole"
        )
        if largest.kind == "function":
            yield "to split an autograd.Function, make it an operator with a rule (model.imports)"
    for operator, size in gathered.most_common(3):
        yield f"{operator} runs whole: {format_size(size)} gathered over {axis} in each micro-batch"


def _is_split(op: Op, axis: str) -> bool:
    return any(axis in dict(result.type.placements) for result in op.results)


def _describe(op: Op, rules: Mapping[str, str]) -> str:
    where = f" at {op.origin.file}:{op.origin.line}" if op.origin.file else ""
    has_rule = op.kind in operators.CONVERSIONS.values() or find_rule(op, rules)
    name = op.args[0] if op.kind == "function" else op.kind
    return f"`{name}`{where}{'' if has_rule else ' has no sharding rule and'}"
