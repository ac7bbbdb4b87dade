"""What a program's folder says about it: settings, layout, IR and source lines."""

import ast
import json
import math
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shardwright.backends.pytorch.blocks import function_name, is_empty
from shardwright.backends.runtime.data import count_steps, open_corpus
from shardwright.backends.runtime.errors import UsageError
from shardwright.backends.runtime.layout import Layout, read_layout
from shardwright.backends.runtime.modes import moment_kinds
from shardwright.compiler.config.schema import ModelConfig
from shardwright.compiler.imports import load_imports
from shardwright.compiler.launch import world_size
from shardwright.compiler.manifest import describe_memory
from shardwright.ir import operators
from shardwright.ir.autocast import widened
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Graph, Op, Phase, Value
from shardwright.ir.program import Program
from shardwright.ir.strategy import DTYPES
from shardwright.ir.text import parse_ir
from shardwright.passes.errors import source_of
from shardwright.passes.memory import plan_memory

RECORD_BYTES = 2**28
"""If a step's boundary values take more, only its first and last micro-batch are recorded."""
PHASES: tuple[Phase, ...] = ("forward", "backward")
"""Those whose results cross a call's boundary."""
_MEMORY = ("peak_bytes", "host_bytes", "resident_bytes")
_DROPOUT = ("native_dropout", "attention")


@dataclass(frozen=True, kw_only=True)
class Plan:
    out: Path
    ranks: int
    settings: dict[str, Any]
    layout: Layout
    model: ModelConfig
    folded: Graph
    """The calls before they were split among ranks."""
    program: Program
    memory: list[dict[str, int]]
    """Each stage's `peak_bytes`, `host_bytes` and `resident_bytes`."""

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.settings["train"]["precision"]]

    @property
    def model_folder(self) -> Path:
        """Where `model.module` is imported from: beside the config file, if there was one."""
        for word in shlex.split(self.settings["compile_command"]):
            if word.startswith("conf=") and (path := Path(word[len("conf=") :])).is_absolute():
                return path.parent
        return Path.cwd()

    def coordinates(self, rank: int) -> dict[str, int]:
        found = dict.fromkeys(("pp", "dp", "cp", "tp"), 0)
        for axis, size in reversed(self.layout["mesh"]):
            rank, found[axis] = divmod(rank, size)
        return found

    def calls_of(self, stage: int, phase: Phase) -> list[int]:
        """The calls for which a stage runs a function on each micro-batch, in their order."""
        chunks = self.program.stages[stage].chunks
        calls = [
            index
            for index, call in enumerate(self.graph.calls)
            if call.chunk in chunks and not is_empty(self.graph.block_of(call), phase)
        ]
        return calls if phase == "forward" else calls[::-1]

    def stage_of(self, call: int) -> int:
        chunk = self.graph.calls[call].chunk
        return next(i for i, stage in enumerate(self.program.stages) if chunk in stage.chunks)

    def function(self, call: int, phase: Phase) -> str:
        return function_name(self.graph.block_of(self.graph.calls[call]), phase)

    def result_counts(self) -> dict[str, int]:
        return {
            function_name(block, phase): len(block.phases[phase].outputs)
            for block in self.graph.blocks.values()
            for phase in PHASES
        }

    @cached_property
    def boundary_bytes(self) -> int:
        """Of one micro-batch's boundary values and their gradients."""
        blocks = map(self.folded.block_of, self.folded.calls)
        return 2 * sum(plain_bytes(value) for block in blocks for value in block.forward.outputs)

    @property
    def watched(self) -> list[int]:
        """The micro-batches of each rank whose boundary values are compared."""
        count = self.program.micro_batches
        if count * self.graph.mesh.data_ranks * self.boundary_bytes <= RECORD_BYTES:
            return list(range(count))
        return sorted({0, count - 1})

    def random_operators(self) -> Iterator[Op]:
        ops = [op for block in self.folded.blocks.values() for op in block.ops()]
        while ops:
            op = ops.pop(0)
            ops += [inner for region in op.regions for inner in region.ops]
            if not op.regions and operators.is_random(op):
                yield op

    @property
    def has_dropout(self) -> bool:
        return any(op.kind in _DROPOUT for op in self.random_operators())

    def stage_file(self, stage: int) -> Path:
        return self.out / "stages" / f"stage_{stage}.py"

    def place(self, file: str | Path, line: int) -> Location:
        path = self.out / file
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
        return Location(str(path), line, lines[line - 1] if 0 < line <= len(lines) else "")

    def places(self, frames: Iterable[tuple[str, int]]) -> list[Location]:
        """Of a stack, the innermost line of the emitted code, then the runtime's beneath it."""
        root = self.out.resolve()
        ours = [(Path(f).relative_to(root), n) for f, n in frames if Path(f).is_relative_to(root)]
        emitted = [frame for frame in ours if frame[0].parts[0] != "runtime"]
        return [self.place(*frame) for frame in dict.fromkeys(emitted[:1] + ours[:1])]

    def find(self, function: str, gradient: str | None = None) -> Location | None:
        """A function's line in blocks.py as that stands now, or where it adds to a gradient."""
        for node in ast.parse((self.out / "blocks.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == function:
                if gradient is None:
                    return self.place("blocks.py", node.lineno)
                lines = [
                    inner.lineno
                    for inner in ast.walk(node)
                    if isinstance(inner, ast.Subscript | ast.Call)
                    and ast.unparse(inner).startswith(
                        (f"dw[{gradient!r}]", f"dw.add_outer({gradient!r},")
                    )
                ]
                return self.place("blocks.py", min(lines)) if lines else None
        return None


def plain_bytes(value: Value) -> int:
    """A value's size in the plain model, which has no 16-bit tensors."""
    return value.type.numel * widened(value.dtype).itemsize


def _parse(dump: Path) -> Graph | Program:
    try:
        return parse_ir(dump.read_text("utf-8"))
    except UserError as error:
        raise ValueError(f"{dump.name}: {error.message}") from None


def read_folder(out: Path) -> Plan:
    ranks = world_size(out)
    try:
        settings = json.loads((out / "settings.json").read_bytes())
        layout, model = read_layout(out), ModelConfig(**settings["model"])
        load_imports([out / "imports" / Path(path).name for path in model.imports])
        dumps = sorted((out / "ir").glob("[0-9]*.ir"))
        (fold,) = (dump for dump in dumps if dump.name.endswith("-fold.ir"))
        folded, program = (_parse(dump) for dump in (fold, dumps[-1]))
        if not (isinstance(folded, Graph) and isinstance(program, Program)):
            raise TypeError("ir/ is incomplete")
        if ranks != math.prod(size for _, size in layout["mesh"]):
            raise ValueError("manifest.json and layout.json differ in their ranks")
        stages = json.loads((out / "manifest.json").read_bytes())["stages"]
        if "peak_bytes" not in stages[0]:  # Release 0.1.0 wrote no memory plan.
            plans = plan_memory(program, "cpu", len(moment_kinds(settings["optimizer"])))
            stages = [describe_memory(plan) for plan in plans]
        memory = [{key: int(stage[key]) for key in _MEMORY} for stage in stages]
        if settings["train"]["epochs"] is not None:
            corpus = open_corpus(out, settings, layout["vocab"])
            settings["train"]["steps"] = count_steps(settings["train"], corpus)
    except UsageError as error:
        at = Location(error.at) if error.at else None
        raise UserError(error.message, at=at, note=error.note, help=error.help) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"cannot read the description of the program in {out}",
            note="`check` needs the three JSON files and ir/ as they were compiled\n"
            f"{type(error).__name__}: {error}",
            help="compile again",
        ) from None
    return Plan(
        out=out,
        ranks=ranks,
        settings=settings,
        layout=layout,
        model=model,
        folded=folded,
        program=program,
        memory=memory,
    )


def read_plan(out: Path) -> Plan:
    """Refuses a program that cannot be compared with the plain model."""
    plan = read_folder(out)
    for op in plan.random_operators():
        if op.kind not in _DROPOUT:
            raise UserError(
                f"the model draws random numbers with `{op.kind}`, so it cannot be checked",
                at=source_of(op),
                note="the program and the plain model draw different numbers, and only dropout "
                "can be switched off from outside",
                help="check a config in the same layout that leaves this randomness out",
            )
    return plan
