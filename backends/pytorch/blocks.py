"""blocks.py: one function for each phase of each distinct block."""

import re
from collections.abc import Iterator

from shardwright.backends.pytorch.function import BlockMemory, Function, split_axes, unpacked
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.pytorch.source import Lines, identifier, literal, tuple_of
from shardwright.ir import dispatch, operators
from shardwright.ir.footprint.allocations import without_free_operators
from shardwright.ir.graph import DEVICE, Block, Graph, Op, Phase, Region, Value

_DOCSTRING = '''"""The model's forward and backward: a function for each phase of each block.

`w` holds a block's weights on this rank, and a backward adds to their gradients in `dw`.
Comments quote the lines of the model that the code came from.
"""'''
_FORWARD_DOCSTRING = '''"""The model in eval mode: no dropout, and nothing saved.

`w` holds a block's weights on this rank. Comments quote the lines of the model.
"""'''
_IMPORTS = {
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "F": "import torch.nn.functional as F",
}
_RUNTIME_MODULES = (
    "attention",
    "balance",
    "dispatch",
    "experts",
    "fused",
    "kernels",
    "losses",
    "matmul",
    "ring",
    "shards",
    "zigzag",
)
_COMPILED = "@compiled"
_CONTEXT = {"weight": "w", "batch": "batch", "constant": "constants", "scalar": "scalars"}
_CONTEXT |= {"add_squares": "watch", "check_value": "check", "check_gradient": "check"}
_CONTEXT |= {"loss_scale": "loss_scale"}
_LEADING = ("w", "dw")
_TRAILING = ("batch", "constants", "scalars", "seeds", "device", "watch", "check", "loss_scale")
_RESERVED = frozenset(
    {*_IMPORTS, *_RUNTIME_MODULES, *_LEADING, *_TRAILING, "aten", "imports", "saved"}
)


def function_name(block: Block, phase: Phase) -> str:
    return f"{identifier(block.name)}_{phase}"


def context(region: Region) -> tuple[list[str], list[str]]:
    """What a function takes besides activations: its arguments before them, and after them."""
    needed = {name for op in region.ops for name in _needs(op)}
    axes = sorted(needed - {*_LEADING, *_TRAILING})
    return [n for n in _LEADING if n in needed], [*(n for n in _TRAILING if n in needed), *axes]


def _needs(op: Op) -> Iterator[str]:
    if op.kind in _CONTEXT:
        yield _CONTEXT[op.kind]
    if op.kind in operators.ACCUMULATES:
        yield "dw"
    if DEVICE in (*op.args, *op.kwargs.values()) or op.kind in operators.CHUNK_TOTALS:
        yield "device"
    if operators.is_random(op):
        yield from ("seeds", *split_axes(op))
    if op.kind in operators.CONVERSIONS.values() and op.kind not in operators.FREE:
        yield op.args[1]
    if not operators.is_aten(op.kind) and "axis" in op.kwargs:
        yield op.kwargs["axis"]


def emit_blocks(
    graph: Graph, has_imports: bool, compiled: bool = False, weight: Region | None = None
) -> str:
    out = Lines()
    reserved = _RESERVED | {axis for axis, _ in graph.mesh.sizes}
    if graph.constants.outputs and graph.trains:  # An evaluation borrows them.
        _emit_constants(out, graph.constants, reserved)
    if weight:
        _emit_weight(out, weight, reserved)
    for block in graph.blocks.values():
        calls = describe_calls([call.name for call in graph.calls if call.block == block.name])
        _emit_block(out, block, calls, reserved, compiled)
    header = _header(_DOCSTRING if graph.trains else _FORWARD_DOCSTRING, out.code(), has_imports)
    return f"{header}{_name_tilings(out)}{out}"


def _name_tilings(out: Lines) -> str:
    """Define each tiling once, at the top of the file."""
    names: dict[str, str] = {}
    for tiling in re.finditer(r"shards\.Tiling\(dim=(\d+)(?:[^()]|\([^()]*\))*\)", out.code()):
        if tiling[0] not in names:
            name = f"ALONG_{tiling[1]}"
            earlier = sum(other.startswith(f"shards.Tiling(dim={tiling[1]},") for other in names)
            names[tiling[0]] = f"{name}_{earlier + 1}" if earlier else name
    definitions = Lines()
    if names:
        definitions.add("")
        definitions.comment("How a dimension is dealt out to the ranks.")
    for tiling_text, name in names.items():
        out.replace(tiling_text, name)
        definitions.add(f"{name} = {tiling_text}")
    return str(definitions)


def _header(docstring: str, code: str, has_imports: bool) -> str:
    used = set(re.findall(r"(?<![\w.])(\w+)\.", code))
    used |= {"torch"} if "aten" in used else set()
    runtime = ", ".join(module for module in _RUNTIME_MODULES if module in used)
    local = ["import imports  # noqa: F401  (it registers the model's own operators)"] * has_imports
    local += [f"from runtime import {runtime}"] if runtime else []
    local += ["from runtime.compiling import compiled"] * (_COMPILED in code.splitlines())
    sections = [
        docstring,
        "\n".join(statement for name, statement in _IMPORTS.items() if name in used),
        "\n".join(["# isort: split", *local]) if local else "",
        "aten = torch.ops.aten" if "aten" in used else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _emit_constants(out: Lines, region: Region, reserved: frozenset[str]) -> None:
    keys = [literal(value.name).text for value in region.outputs]
    (region,), _ = without_free_operators([region])
    function = Function(out, BlockMemory([region]), region, reserved, (), {})
    leading, trailing = context(region)
    out.add("", "")
    with out.suite(f"def constants({', '.join([*leading, *trailing])})"):
        out.docstring("The tables that depend on no input or parameter. Computed once.")
        function.write()
        entries = (f"{k}: {function.text(v)}" for k, v in zip(keys, region.outputs, strict=True))
        out.add(f"return {{{', '.join(entries)}}}")


def _emit_weight(out: Lines, region: Region, reserved: frozenset[str]) -> None:
    (region,), _ = without_free_operators([region])
    function = Function(out, BlockMemory([region]), region, reserved, (), {})
    out.add("", "")
    with out.suite("def loss_weight(batch, device)"):
        out.docstring("A micro-batch's weight in the step's mean. Runs on the host, beforehand.")
        function.write()
        out.add(f"return {function.text(*region.outputs)}")


def _emit_block(
    out: Lines, block: Block, calls: str, reserved: frozenset[str], compiled: bool
) -> None:
    regions, same = without_free_operators(list(block.phases.values()))
    memory = BlockMemory(regions)
    inherited: dict[Value, str] = {}
    for phase, region in zip(block.phases, regions, strict=True):
        saved = tuple(dict.fromkeys(same.get(value, value) for value in block.saved(phase)))
        function = Function(out, memory, region, reserved, saved, inherited)
        leading, trailing = context(block.phases[phase])
        inputs = [function.text(value) for value in region.inputs]
        parameters = [*leading, *(["saved"] if inherited else []), *inputs, *trailing]
        if is_empty(block, phase):
            continue
        out.add("", "", *[_COMPILED] * (compiled and not dispatch.routed(block.ops())))
        with out.suite(f"def {function_name(block, phase)}({', '.join(parameters)})"):
            if phase == "forward":
                out.docstring(f"Runs as {calls}.")
            if inherited:
                out.add(f"{unpacked(list(inherited.values()))} = saved")
            function.write()
            results = [function.text(value) for value in region.outputs]
            inherited = {value: function.text(value) for value in saved}
            if saved:
                out.add(f"saved = {tuple_of(inherited.values())}")
            if results or saved:
                out.add(f"return {', '.join([*results, *(['saved'] if saved else [])])}")


def is_empty(block: Block, phase: Phase) -> bool:
    """Whether a phase has nothing to do, as the backward of a frozen embedding has."""
    region = block.phases[phase]
    return not (region.ops or region.outputs or block.saved(phase))
