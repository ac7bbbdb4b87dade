"""stages/: a class for each pipeline stage."""

import re

from shardwright.backends.pytorch import blocks
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.pytorch.routines import Routines, named_buckets
from shardwright.backends.pytorch.source import Lines, literal
from shardwright.backends.pytorch.steps import Step
from shardwright.ir.graph import CONSTANTS
from shardwright.ir.program import Program


def emit_stages(program: Program) -> dict[str, str]:
    modules = [f"stage_{index}" for index in range(len(program.stages))]
    package = Lines()
    package.docstring("What each pipeline stage does in a training step.")
    package.add("", *_import(modules), "")
    package.add(f"STAGES = [{', '.join(f'{module}.Stage' for module in modules)}]")
    files = {f"stages/{module}.py": _stage(program, i) for i, module in enumerate(modules)}
    return {"stages/__init__.py": str(package), **files}


def _import(modules: list[str]) -> list[str]:
    """One import of all the modules, laid out as import sorters do."""
    line = f"from . import {', '.join(modules)}"
    return [line] if len(line) <= 88 else ["from . import (", *(f"    {m}," for m in modules), ")"]


def _stage(program: Program, index: int) -> str:
    graph, stage, step = program.graph, program.stages[index], Step(program, index)
    named = named_buckets(graph, stage)
    methods = Lines()
    methods.add("")
    step.method(methods)
    for routine in stage.routines:
        methods.add("")
        Routines(program, stage).method(methods, routine)
    used = set(re.findall(r"self\.(\w+)", methods.code()))
    constants = Lines()
    if "constants" in used:
        _constants(constants, program)
        used |= set(re.findall(r"self\.(\w+)", constants.code()))

    out = Lines()
    calls = [call.name for call in graph.calls if call.chunk in stage.chunks]
    out.docstring(f"Pipeline stage {index} of {len(program.stages)}: {describe_calls(calls)}.")
    standard = ["from collections import defaultdict"] * ("saved" in used)
    standard += ["from functools import cached_property"] * ("constants" in used)
    for section in (
        standard,
        ["import torch"] * bool(step.shapes),
        ["# isort: split", "import blocks"],
    ):
        out.add(*([""] * bool(section)), *section)
    if step.shapes:
        out.add("")
        out.comment("The shape and dtype of each tensor in a message to this stage.")
    for name, tensors in step.shapes.items():
        out.add(f"{name} = [{', '.join(literal(tensor).text for tensor in tensors)}]")
    out.add("", "")
    with out.suite("class Stage"):
        with out.suite("def __init__(self, mesh, model, optimizer)"):
            fields = {
                "model": "model",
                "buckets": "model.buckets",
                **{field: f"model.bucket({literal(name).text})" for name, field in named.items()},
                "optimizer": "optimizer",
                "device": "mesh.device",
                **{axis: f"mesh[{literal(axis).text}]" for axis, _ in graph.mesh.axes},
                **{step.link(peer): f"mesh.link({peer})" for peer in step.peers},
                "saved": "defaultdict(dict)",
            }
            remarks = {
                "buckets": "the parameters of each call, in order",
                "saved": "micro-batch -> call -> what its backward needs",
            }
            for name, value in fields.items():
                if name in used:
                    out.add(f"self.{name} = {value}")
                    if name in remarks:
                        out.remark(remarks[name])
        out.extend(constants)
        out.extend(methods)
    return str(out)


def _constants(out: Lines, program: Program) -> None:
    given = {"w": f"self.model.bucket({literal(CONSTANTS).text}).weights", "device": "self.device"}
    leading, trailing = blocks.context(program.graph.constants)
    out.add("", "@cached_property")
    with out.suite("def constants(self)"):
        out.comment("Not in __init__: the buffers get their values later.")
        out.add(f"return blocks.constants({', '.join(given[n] for n in (*leading, *trailing))})")
