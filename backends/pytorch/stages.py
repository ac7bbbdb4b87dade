"""stages/ and evaluation/: a class for each pipeline stage."""

import ast
import re
from dataclasses import dataclass
from typing import get_args

from shardwright.backends.pytorch import blocks
from shardwright.backends.pytorch.ranges import describe_calls, plus, range_text
from shardwright.backends.pytorch.routines import Routines, named_buckets
from shardwright.backends.pytorch.source import Lines, literal, tuple_of
from shardwright.backends.pytorch.steps import Step
from shardwright.ir.extents import offloaded
from shardwright.ir.graph import CONSTANTS, Phase
from shardwright.ir.program import Program, Routine


def emit_stages(program: Program) -> dict[str, str]:
    modules = [f"stage_{index}" for index in range(len(program.stages))]
    package = Lines()
    trains = program.graph.trains
    folder, task = ("stages", "in a training step") if trains else ("evaluation", "to evaluate")
    package.docstring(f"What each pipeline stage does {task}.")
    package.add("", *_import(modules), "")
    package.add(f"STAGES = [{', '.join(f'{module}.Stage' for module in modules)}]")
    files = {f"{folder}/__init__.py": str(package)}
    bases: dict[tuple[str, ...], _Class] = {}
    for index, module in enumerate(modules):
        own = _class(program, index)
        files[f"{folder}/{module}.py"] = _module(program, own, bases.get(own.routines))
        bases.setdefault(own.routines, own)
    return files


def _import(modules: list[str]) -> list[str]:
    """One import of all the modules, laid out as import sorters do."""
    line = f"from . import {', '.join(modules)}"
    return [line] if len(line) <= 88 else ["from . import (", *(f"    {m}," for m in modules), ")"]


@dataclass(frozen=True)
class _Class:
    """A stage's class, before it is known which of its members another stage has already."""

    index: int
    members: dict[str, Lines]
    meanings: dict[str, str]
    """For each member, a text that is equal only where the members do the same."""
    shapes: list[str]
    routines: tuple[str, ...]


def _class(program: Program, index: int) -> _Class:
    stage, step = program.stages[index], Step(program, index)
    routines = Routines(program, stage)
    members = {name: Lines() for name in ("calls", "__init__", "constants", "step")}
    step.method(members["step"])
    names = [routines.name(routine.phase, routine.chunk) for routine in stage.routines]
    for name, routine in sorted(zip(names, stage.routines, strict=True), key=_reading_order):
        routines.method(members.setdefault(name, Lines()), routine)
    if "constants" in _attributes(members):
        _constants(members["constants"], program)
    if "calls" in _attributes(members):
        _call_numbers(members["calls"], program, index)
    _init(members["__init__"], step, _attributes(members))

    members = {name: lines for name, lines in members.items() if lines.code()}
    shapes = [
        f"{name} = [{', '.join(literal(tensor).text for tensor in tensors)}]"
        for name, tensors in step.shapes.items()
    ]
    meanings = {name: ast.dump(ast.parse(str(lines))) for name, lines in members.items()}
    meanings["step"] += repr(shapes)
    return _Class(index, members, meanings, shapes, tuple(meanings[name] for name in sorted(names)))


def _reading_order(named: tuple[str, Routine]) -> tuple[int, int]:
    _, routine = named
    return routine.chunk, get_args(Phase).index(routine.phase)


def _attributes(members: dict[str, Lines]) -> set[str]:
    return {name for lines in members.values() for name in re.findall(r"self\.(\w+)", lines.code())}


def _module(program: Program, own: _Class, base: _Class | None) -> str:
    members = {
        name: lines
        for name, lines in own.members.items()
        if base is None or base.meanings.get(name) != own.meanings[name]
    }
    code = "\n".join(lines.code() for lines in members.values())
    shapes = own.shapes if "step" in members else []

    out = Lines()
    _describe(out, program, own.index)
    standard = ["from collections import defaultdict"] * ("defaultdict(" in code)
    standard += ["from functools import cached_property"] * ("constants" in members)
    trains, has_blocks = program.graph.trains, "blocks." in code
    local = ["import blocks"] * (has_blocks and trains)
    siblings = ["blocks"] * (has_blocks and not trains) + ([f"stage_{base.index}"] if base else [])
    local += ["from runtime.activations import Activations"] * ("Activations(" in code)
    local += ["from runtime.nans import NanDetector"] * ("NanDetector(" in code)
    local += ["from runtime.watch import Watch"] * ("Watch(" in code)
    for section in (
        standard,
        ["import torch"] * bool(shapes),
        ["# isort: split", *local] * bool(local),
        [f"from . import {', '.join(siblings)}"] if siblings else [],
    ):
        out.add(*([""] * bool(section)), *section)
    if shapes:
        out.add("")
        out.comment("The shape and dtype of each tensor in a message to this stage.")
        out.add(*shapes)
    out.add("", "")
    with out.suite(f"class Stage(stage_{base.index}.Stage)" if base else "class Stage"):
        if base:
            out.docstring(f"Runs its own layers as stage {base.index} does.")
        for position, lines in enumerate(members.values()):
            out.add(*[""] * bool(base or position))
            out.extend(lines)
    return str(out)


def _describe(out: Lines, program: Program, index: int) -> None:
    graph = program.graph
    title = f"Pipeline stage {index} of {len(program.stages)}"
    chunks = [
        describe_calls([graph.calls[call].name for call in graph.calls_in(chunk)])
        for chunk in program.stages[index].chunks
    ]
    if len(chunks) == 1:
        out.docstring(f"{title}: {chunks[0]}.")
        return
    out.docstring(f"{title}.")
    out.add("")
    for number, calls in enumerate(chunks):
        out.comment(f"Chunk {number}: {calls}")


def _call_numbers(out: Lines, program: Program, index: int) -> None:
    spans = [range_text(program.graph.calls_in(chunk)) for chunk in program.stages[index].chunks]
    out.add(f"calls = {spans[0] if len(spans) == 1 else tuple_of(f'*{span}' for span in spans)}")
    out.remark("their places in the model, which seed their randomness")


def _init(out: Lines, step: Step, used: set[str]) -> None:
    def link(peer: int) -> str:
        offset = peer - step.index
        stage = plus('mesh["pp"].index', offset) if abs(offset) == 1 else peer
        split = f", split_over={literal(step.program.split_messages).text}"
        return f"mesh.link({stage}{split * (peer in step.split_links)})"

    tier = offloaded(step.program).activations
    parked = f"lambda: Activations(model.tiers, {literal(tier).text})"
    named = named_buckets(step.graph, step.stage)
    pools = [bucket.name for bucket in step.stage.buckets if bucket.is_pool]
    fields = {
        "model": "model",
        "buckets": "model.buckets",
        **{field: f"model.bucket({literal(name).text})" for name, field in named.items()},
        **{named[name]: f"model.pools[{place}]" for place, name in enumerate(pools)},
        "optimizer": "optimizer",
        "training": "training",
        "nans": "NanDetector(mesh, model, optimizer)",
        "watch": "Watch(mesh, model, optimizer)",
        "device": "mesh.device",
        **{axis: f"mesh[{literal(axis).text}]" for axis, _ in step.graph.mesh.sizes},
        **{step.link(peer): link(peer) for peer in step.peers},
        "saved": f"defaultdict({'dict' if tier == 'none' else parked})",
    }
    remarks = {
        "buckets": "the parameters of each call, in order",
        "vectors": "the calls' norm weights and the like, which move as one",
        "training": "the stage that trains the same layers",
        "saved": "micro-batch -> call -> what its next phase needs",
    }
    partner = "optimizer" if step.graph.trains else "training"
    with out.suite(f"def __init__(self, mesh, model, {partner})"):
        for name in filter(used.__contains__, fields):
            out.add(f"self.{name} = {fields[name]}")
            if name in remarks:
                out.remark(remarks[name])


def _constants(out: Lines, program: Program) -> None:
    given = {"w": f"self.model.bucket({literal(CONSTANTS).text}).weights"}
    leading, trailing = blocks.context(program.graph.constants)
    arguments = [given.get(name, f"self.{name}") for name in (*leading, *trailing)]
    out.add("@cached_property")
    with out.suite("def constants(self)"):
        if not program.graph.trains:
            out.add("return self.training.constants")
            return
        out.comment("Not in __init__: the buffers get their values later.")
        out.add(f"return blocks.constants({', '.join(arguments)})")
