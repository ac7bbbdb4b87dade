"""The parts of layout.json that say what each probe in blocks.py stands for, in each call."""

from collections.abc import Mapping
from typing import Any

from shardwright.ir import paths
from shardwright.ir.graph import Block, Graph
from shardwright.ir.program import Program, StopAtNan, WatchGradients


def watched_modules(program: Program) -> tuple[str, ...]:
    step = program.stages[0].step
    return next((item.modules for item in step if isinstance(item, WatchGradients)), ())


def describe_probes(program: Program, entries: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`entries` has each parameter's other names."""
    tables = {}
    if modules := watched_modules(program):
        tables["watch"] = _watch(program.graph, modules, entries)
    if StopAtNan() in program.stages[0].step:
        tables["nans"] = _nans(program.graph)
    return tables


def _watch(
    graph: Graph, modules: tuple[str, ...], entries: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    measured: dict[str, set[str]] = {module: set() for module in modules}
    calls = []
    for call in graph.calls:
        own = {}
        for op in graph.block_of(call).ops():
            if op.kind == "add_squares":
                own[op.origin.module] = module = paths.absolute(op.origin.module, call.module)
                measured[module].add(op.args[1])
        calls.append(own)
    parameters = {}
    for name in (name for name, p in graph.parameters.items() if p.role == "trainable"):
        around = {p for alias in (name, *entries[name]["aliases"]) for p in paths.prefixes(alias)}
        if holders := sorted(around & measured.keys()):
            parameters[name] = holders
            for module in holders:
                measured[module].add("parameters")
    return {
        "modules": {module: sorted(found) for module, found in measured.items() if found},
        "calls": calls,
        "parameters": parameters,
    }


def _nans(graph: Graph) -> dict[str, Any]:
    return {
        "calls": [{"name": call.name, "block": call.block} for call in graph.calls],
        "sites": {name: _sites(block) for name, block in graph.blocks.items()},
    }


def _sites(block: Block) -> list[dict[str, Any]]:
    """In the order of their numbers."""
    return [
        {"operator": op.args[2], "phase": phase, **vars(op.origin)}
        for phase, region in block.phases.items()
        for op in region.ops
        if op.kind in ("check_value", "check_gradient")
    ]
