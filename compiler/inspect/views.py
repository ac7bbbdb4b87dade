"""What `inspect` prints."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.inspect.collectives import Collective, list_collectives
from shardwright.compiler.inspect.folder import ProgramFolder
from shardwright.compiler.inspect.names import abbreviate, ranges
from shardwright.compiler.inspect.parameters import Placed, list_parameters
from shardwright.compiler.inspect.selection import Selection, format_excerpt
from shardwright.compiler.outlay import describe_step
from shardwright.compiler.step_text import describe_samples
from shardwright.compiler.strategy.mesh import describe_mesh
from shardwright.ir.diagnostics import UserError
from shardwright.ir.program import Program
from shardwright.ir.text.vocabulary import DTYPE_NAMES
from shardwright.ir.types import COPY, Shard

_WIDEST_NAMES = 48


def plan(folder: ProgramFolder, selection: Selection) -> str:
    program, manifest = folder.program, folder.manifest
    graph, mesh = program.graph, program.graph.mesh
    with folder.reading(folder.out / "settings.json"):
        train = folder.settings["train"]
        samples = program.samples(train["micro_batch"])
        micro_batches = counted(program.micro_batches, "micro-batch", "es")
        size = describe_samples(folder.settings["model"]["task"], samples, train["seq_len"])
        step = f"{size} in {train['precision']}; "
        step += f"a rank runs {micro_batches} of {train['micro_batch']}"
    with folder.reading(folder.out / "manifest.json"):
        parameters, parallel = counted(manifest["parameters"], "parameter"), manifest["parallel"]
        layout = [describe_mesh(mesh)]
        layout += [f"ZeRO-{parallel['zero']}"] * (mesh.data_ranks > 1)
        layout += ["sequence parallel"] * bool(mesh.size("tp") > 1 and parallel.get("sequence"))
        layout += [f"{parallel['schedule']} schedule"] * (mesh.size("pp") > 1)
        memory = [_memory(manifest["stages"][index]) for index in range(len(program.stages))]

    layers = Counter(call.block for call in graph.calls)
    blocks = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in layers.items())
    rows = [("model", f"{parameters}: {blocks}"), ("mesh", ", ".join(layout)), ("step", step)]
    collectives = list_collectives(program, selection)
    for index in selection.stages(program):
        chunks = program.stages[index].chunks
        calls = abbreviate([call.name for call in graph.calls if call.chunk in chunks])
        rows += [(f"stage {index}", calls), ("  memory", memory[index])]
        if traffic := _traffic(row for row in collectives if row.stage == index):
            rows.append(("  traffic", f"{traffic}, on a rank in a step"))
    with folder.reading(folder.out / "manifest.json"):
        rows += [("predicted", describe_step(folder.predicted))] if folder.predicted else []
    rows.append(("passes", ", ".join(folder.passes)))
    return _table(rows)


def _memory(stage: dict[str, int]) -> str:
    held = f"{format_size(stage['parameter_bytes'])} of parameters on a rank"
    if "peak_bytes" not in stage:  # Release 0.1.0 wrote no memory plan.
        return held
    return f"{held}; a predicted peak of {format_size(stage['peak_bytes'])}"


def _traffic(collectives: Iterable[Collective]) -> str:
    totals: Counter[str] = Counter()
    for row in collectives:
        totals[row.axis] += row.nbytes * row.count
    del totals["all"]
    return ", ".join(f"{format_size(size)} over {axis}" for axis, size in totals.most_common())


def ir(folder: ProgramFolder, name: str, selection: Selection) -> str:
    if not selection:
        return folder.text_after(name)
    return format_excerpt(folder.ir_after(name), selection, folder.program)


def diff(folder: ProgramFolder, names: Sequence[str], selection: Selection) -> str:
    """Between the IR after two passes. One pass is compared with the pass before it."""
    if len(names) == 1:
        if not (place := folder.passes.index(folder.find_pass(names[0]))):
            raise UserError(f"nothing comes before `{names[0]}`", help=f"use --ir {names[0]}")
        names = folder.passes[place - 1 : place + 1]
    old, new = (ir(folder, name, selection).splitlines(keepends=True) for name in names)
    labels = [f"after {name}" for name in names]
    changes = "".join(difflib.unified_diff(old, new, labels[0], labels[1]))
    return changes or f"The IR is the same {labels[0]} and {labels[1]}.\n"


def parameters(program: Program, selection: Selection) -> str:
    rows = [
        (
            ranges(row.stages) or "unused",
            abbreviate(row.names),
            f"{DTYPE_NAMES[row.type.dtype]}{list(row.type.global_shape)}",
            str(list(row.type.shape)),
            "; ".join(_placement(row, program)) or "whole",
        )
        for row in list_parameters(program, selection)
    ]
    heads = "stage", "parameter", "shape", "on a rank", "placement"
    return _table([heads, *rows]) if rows else "There are no parameters here.\n"


def _placement(row: Placed, program: Program) -> Iterator[str]:
    for axis, where in row.type.placements:
        if isinstance(where, Shard):
            padded = ", padded" * where.tiling.is_padded(program.graph.mesh.size(axis))
            yield f"dimension {where.dim} split over {axis}{padded}"
        elif where is COPY:
            yield f"copied over {axis}"
    if row.owners > 1:
        yield f"ZeRO-{row.zero} over {row.owners} ranks"
    if row.params != "none":
        yield f"weights on {row.params}"
    if row.optimizer != "none":
        yield f"optimizer on {row.optimizer}"
    if row.by_muon:
        yield "stepped by Muon"
    if row.role != "trainable":
        yield row.role


def collectives(program: Program, selection: Selection) -> str:
    rows = [
        (
            str(row.stage),
            row.kind,
            describe_group(row),
            "up to " * row.is_uneven + format_size(row.nbytes),
            f"{row.count:,}",
            row.phase or "",
            _shortened(row.names),
            row.why + f" ({row.source})" * bool(row.source),
        )
        for row in list_collectives(program, selection)
    ]
    heads = "stage", "collective", "group", "bytes", "count", "phase", "for", "why"
    return _table([heads, *rows], right=(3, 4)) if rows else "Nothing is communicated here.\n"


def describe_group(row: Collective) -> str:
    if row.peers:
        word = {"send": "to", "receive": "from"}.get(row.kind, "with")
        return f"pp, {word} {ranges(row.peers)}"
    return f"{row.axis}, {row.ranks} ranks" + f", {row.stride} apart" * (row.stride > 1)


def _shortened(names: Sequence[str]) -> str:
    text = abbreviate(names)
    if len(text) > _WIDEST_NAMES and ", " in text:
        return f"{names[0]} and {len(names) - 1} more"
    return text


def _table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """One line for each row however wide, so that grep and sort work."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(r)]
        for r in rows
    )
    return "".join("  ".join(line).rstrip() + "\n" for line in cells)
