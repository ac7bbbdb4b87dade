"""What `compile` prints: the plan in a few lines, what looks unintended, and what to run next."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardwright.backends.launch import BATCH_SCRIPT, TRAIN_JOB, Job
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.runtime.data.named import describe_form
from shardwright.backends.runtime.errors import counted
from shardwright.compiler.cluster import job_warnings
from shardwright.compiler.config.keys import default_of
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.driver import CompiledProgram
from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.inspect.names import family
from shardwright.compiler.manifest import demand
from shardwright.compiler.outlay import Outlay, describe_step
from shardwright.compiler.plan_text import describe_usage
from shardwright.compiler.planner.text import describe_choice
from shardwright.compiler.step_text import describe_samples
from shardwright.compiler.strategy.mesh import describe_mesh
from shardwright.compiler.tuning.statements import format_tuning
from shardwright.ir import operators
from shardwright.ir.dispatch import planned_load
from shardwright.ir.extents import offloaded
from shardwright.ir.graph import Graph, Op
from shardwright.passes.context.attention import describe_ways
from shardwright.passes.costs import matmul_flops
from shardwright.passes.tensor.directives import matrices
from shardwright.passes.tensor.user_rules import find_rule

_NOTABLE_SHARE = 0.05


def print_summary(compiled: CompiledProgram) -> None:
    console = Console(highlight=False, soft_wrap=True)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in _rows(compiled):
        table.add_row(label, Text(text))
    with console.capture() as captured:
        console.print(table, soft_wrap=False, width=None if console.is_terminal else 200)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    for warning in _warnings(compiled):
        console.print(Text.assemble(("warning: ", "yellow"), warning))

    out = _shown(compiled.out)
    ranks, script = compiled.manifest["world_size"], shlex.quote(f"{out}/train.py")
    console.print(Text(f"\n{out}/report.html shows this plan in pictures."))
    console.print(Text(f"Wrote {out}. Train it with either of:"))
    console.print(Text(f"  shardwright run {shlex.quote(out)}", style="bold"))
    console.print(Text(f"  torchrun --nproc-per-node {ranks} {script}", style="bold"))


def _shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _rows(compiled: CompiledProgram) -> Iterator[tuple[str, str]]:
    strategy, manifest, train = compiled.lowered.strategy, compiled.manifest, compiled.config.train
    mesh, tree = strategy.mesh, ModuleTree(compiled.model.module)
    start = "pretrained" if compiled.model.pretrained else "fresh weights"
    yield "model", f"{compiled.model.name}: {counted(manifest['parameters'], 'parameter')}, {start}"
    yield from _tuning_rows(compiled)
    if compiled.plan:
        yield from describe_choice(compiled.plan)
    zero = f", ZeRO-{strategy.zero}" if mesh.data_ranks > 1 else ""
    zero += f" in groups of {strategy.zero_group}" if zero and strategy.zero_group else ""
    schedule = f", {strategy.schedule} schedule" if mesh.size("pp") > 1 else ""
    schedule += f" ({strategy.chunks} chunks)" if strategy.chunks > 1 else ""
    sequence = ", sequence parallel" if strategy.sequence and mesh.size("tp") > 1 else ""
    yield "mesh", f"{describe_mesh(mesh)}{zero}{sequence}{schedule}"
    samples = strategy.micro_batches * train.micro_batch * mesh.size("dp")
    micro_batches = counted(strategy.micro_batches, "micro-batch", "es")
    size = describe_samples(compiled.config.model.task, samples, train.seq_len)
    yield "step", f"{size}; a rank runs {micro_batches} of {train.micro_batch}"
    program = compiled.lowered.program
    if (cp := mesh.size("cp")) > 1:
        yield (
            "context",
            f"{train.seq_len // cp} positions on a rank; {describe_ways(program.graph)}",
        )
    for index, stage in enumerate(manifest["stages"]):
        chunks = (
            describe_calls([call.name for call in program.graph.calls if call.chunk == chunk])
            for chunk in program.stages[index].chunks
        )
        held = f"{format_size(stage['parameter_bytes'])} of parameters on a rank"
        yield f"stage {index}", f"{'; '.join(chunks)} ({held})"
    for kind, label in (("column", "by column"), ("row", "by row"), ("none", "not split")):
        if modules := [path for path, split in strategy.splits.items() if split == kind]:
            yield label, ", ".join(tree.compress(modules))
    if others := _other_splits(compiled.lowered.history["tensor"], strategy.splits):
        yield "also split", ", ".join(others)
    if by_muon := [name for name, each in program.graph.parameters.items() if each.muon_steps]:
        yield "Muon", f"{', '.join(dict.fromkeys(map(family, by_muon)))}; AdamW steps the rest"
    yield from _memory_rows(compiled, tree)
    yield "predicted", describe_step(manifest["predicted"])
    if run := manifest["predicted"]["run"]:
        yield "  all steps", str(Outlay(**run))
    yield "data", compiled.data.description
    if form := compiled.data.entry.get("sample"):
        yield "  a sample", describe_form(form)
    yield "cluster", f"{Job.of(compiled.model.name, strategy)}: {BATCH_SCRIPT} or {TRAIN_JOB}"


def _tuning_rows(compiled: CompiledProgram) -> Iterator[tuple[str, str]]:
    trained, total = (compiled.manifest[key] for key in ("trained_parameters", "parameters"))
    if trained < total:
        yield "trained", f"{counted(trained, 'parameter')} ({trained / total:.2%})"
    for statement in format_tuning(compiled.tuning, compiled.model.module):
        yield "", statement


def _memory_rows(compiled: CompiledProgram, tree: ModuleTree) -> Iterator[tuple[str, str]]:
    strategy, plans = compiled.lowered.strategy, compiled.lowered.memory
    for zero in sorted(set(strategy.zero_stages.values()) if strategy.mesh.data_ranks > 1 else ()):
        modules = [path for path, stage in strategy.zero_stages.items() if stage == zero]
        yield f"ZeRO-{zero}", ", ".join(tree.compress(modules))
    for label, chosen in (("recompute", strategy.recompute), ("selective", strategy.selective)):
        if chosen:
            yield label, "every layer" if chosen == "full" else ", ".join(tree.compress(chosen))
    if strategy.loss_chunk:
        yield "loss", f"in chunks of {counted(strategy.loss_chunk, 'position')}"
    if tiers := [f"{what} to {to}" for what, to in vars(strategy.offload).items() if to != "none"]:
        yield "offload", ", ".join(tiers)

    budget = f", within {format_size(strategy.budget)}" if strategy.budget else ""
    device = {"cpu": "the CPU (cluster.device=cuda plans for GPUs)", "cuda": "GPUs"}[
        strategy.device
    ]
    yield "memory", f"each rank's peak in {strategy.precision}{budget}, planned for {device}"
    for index, plan in enumerate(plans):
        elsewhere = ((plan.host, "on the host"), (plan.disk, "on disk"))
        parts = [f"{format_size(plan.peak.device)} ({describe_usage(plan.peak)})"]
        parts += [f"{format_size(size)} {where}" for size, where in elsewhere if size]
        yield f"  stage {index}", ", ".join(parts)
    if load := planned_load(compiled.lowered.program.graph):
        limit = "memory.expert_load" if load == strategy.expert_load else "the most that it can"
        yield "  experts", f"while a rank gets up to {load:g}x its even share of tokens ({limit})"
    if copy := max(plan.snapshot for plan in plans):
        yield "saves", f"in the background, from a copy of up to {format_size(copy)} on the host"
    elif strategy.background_saves:
        yield "saves", "training waits for each, since offloaded state is not copied"


def _other_splits(graph: Graph, modules: Container[str]) -> list[str]:
    """The split matrices that no `split` statement for one of these modules stands for."""
    named = {matrix.parameter for matrix in matrices(graph) if matrix.module in modules}
    split = (
        re.sub(r"\.\d+\.", ".*.", name)
        for name, parameter in graph.parameters.items()
        if name not in named
        and len(parameter.type.shape) > 1
        and parameter.type.shape != parameter.type.global_shape
    )
    return list(dict.fromkeys(split))


def _warnings(compiled: CompiledProgram) -> Iterator[str]:
    config, model, strategy = compiled.config, compiled.model, compiled.lowered.strategy
    ranks, gpus = strategy.mesh.world_size, torch.cuda.device_count()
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
                    if not _is_split(user, axis) and user.kind != "merge_cross_entropy":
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
