"""What `compile` prints: the plan in a few lines, what looks unintended, and what to run next."""

import os
import re
import shlex
from collections.abc import Container, Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardwright.backends.launch import BATCH_SCRIPT, TRAIN_JOB, Job
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.runtime.data.named import describe_form
from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.driver import CompiledProgram
from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.inspect.names import family
from shardwright.compiler.outlay import Outlay, describe_step
from shardwright.compiler.plan_text import describe_usage
from shardwright.compiler.planner.text import describe_choice
from shardwright.compiler.step_text import describe_samples
from shardwright.compiler.strategy.mesh import describe_mesh
from shardwright.compiler.summary_warnings import find_warnings
from shardwright.compiler.tuning.statements import format_tuning
from shardwright.ir.dispatch import planned_load
from shardwright.ir.graph import Graph
from shardwright.passes.context.attention import describe_ways
from shardwright.passes.tensor.directives import matrices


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
    for warning in find_warnings(compiled):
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
    samples = compiled.lowered.program.samples(train.micro_batch)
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
