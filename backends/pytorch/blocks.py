"""blocks.py: one function for each phase of each distinct block."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwright.backends.pytorch.expressions import expression
from shardwright.backends.pytorch.ranges import describe_calls
from shardwright.backends.pytorch.source import Expr, Lines, identifier, literal, tuple_of
from shardwright.backends.pytorch.variables import (
    Variables,
    choose_inlined,
    returned,
    returns_sequence,
)
from shardwright.ir import operators
from shardwright.ir.builder import substitute
from shardwright.ir.graph import DEVICE, Block, Graph, Op, Phase, Region, Value
from shardwright.ir.types import LOCAL, PARTIAL, Shard

_DOCSTRING = '''"""The model's forward and backward: a function for each phase of each block.

`w` holds a block's weights on this rank, and a backward adds to their gradients in `dw`.
Comments quote the lines of the model that the code came from.
"""'''
_IMPORTS = {
    "torch": "import torch",
    "dist": "import torch.distributed as dist",
    "F": "import torch.nn.functional as F",
}
_RUNTIME_MODULES = ("attention", "kernels", "losses", "shards")
_FREE = frozenset({"copy_to", "retag", "detach"})
"""Operators that change only what the compiler knows of a tensor."""
_CONTEXT = {"weight": "w", "batch": "batch", "constant": "constants", "scalar": "scalars"}
_LEADING = ("w", "dw")
_TRAILING = ("batch", "constants", "scalars", "seeds", "device")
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
    if operators.has_effect(op):
        yield "dw"
    if DEVICE in (*op.args, *op.kwargs.values()):
        yield "device"
    if operators.is_random(op):
        yield from ("seeds", *_split_axes(op))
    if op.kind in operators.CONVERSIONS.values() and op.kind not in _FREE:
        yield op.args[1]
    if not operators.is_aten(op.kind) and "axis" in op.kwargs:
        yield op.kwargs["axis"]


def _split_axes(op: Op) -> list[str]:
    placements = op.results[0].type.placements
    return [axis for axis, where in placements if isinstance(where, Shard) or where is LOCAL]


def emit_blocks(graph: Graph, has_imports: bool) -> str:
    out = Lines()
    reserved = _RESERVED | {axis for axis, _ in graph.mesh.axes}
    if graph.constants.outputs:
        _emit_constants(out, graph.constants, reserved)
    for block in graph.blocks.values():
        calls = describe_calls([call.name for call in graph.calls if call.block == block.name])
        _emit_block(out, block, calls, reserved)
    header = _header(out.code(), has_imports)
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


def _header(code: str, has_imports: bool) -> str:
    used = set(re.findall(r"(?<![\w.])(\w+)\.", code))
    used |= {"torch"} if "aten" in used else set()
    runtime = ", ".join(module for module in _RUNTIME_MODULES if module in used)
    local = ["import imports  # noqa: F401  (it registers the model's own operators)"] * has_imports
    local += [f"from runtime import {runtime}"] if runtime else []
    sections = [
        _DOCSTRING,
        "\n".join(statement for name, statement in _IMPORTS.items() if name in used),
        "\n".join(["# isort: split", *local]) if local else "",
        "aten = torch.ops.aten" if "aten" in used else "",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _emit_constants(out: Lines, region: Region, reserved: frozenset[str]) -> None:
    keys = [literal(value.name).text for value in region.outputs]
    (region,), _ = _without_free_operators([region])
    function = _Function(out, region, reserved, (), {})
    leading, trailing = context(region)
    out.add("", "")
    with out.suite(f"def constants({', '.join([*leading, *trailing])})"):
        out.docstring("The tables that depend on no input or parameter. Computed once.")
        function.body()
        entries = (f"{k}: {function.text(v)}" for k, v in zip(keys, region.outputs, strict=True))
        out.add(f"return {{{', '.join(entries)}}}")


def _emit_block(out: Lines, block: Block, calls: str, reserved: frozenset[str]) -> None:
    regions, same = _without_free_operators(list(block.phases.values()))
    inherited: dict[Value, str] = {}
    for phase, region in zip(block.phases, regions, strict=True):
        saved = tuple(dict.fromkeys(same.get(value, value) for value in block.saved(phase)))
        function = _Function(out, region, reserved, saved, inherited)
        leading, trailing = context(block.phases[phase])
        inputs = [function.text(value) for value in region.inputs]
        parameters = [*leading, *(["saved"] if inherited else []), *inputs, *trailing]
        if is_empty(block, phase):
            continue
        out.add("", "")
        with out.suite(f"def {function_name(block, phase)}({', '.join(parameters)})"):
            if phase == "forward":
                out.docstring(f"Runs as {calls}.")
            if inherited:
                out.add(f"{_unpacked(list(inherited.values()))} = saved")
            function.body()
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


def _unpacked(names: Sequence[str]) -> str:
    plain = ", ".join(names)
    return plain if len(names) > 1 and len(plain) <= 80 else tuple_of(names)


def _without_free_operators(regions: list[Region]) -> tuple[list[Region], dict[Value, Value]]:
    same: dict[Value, Value] = {}
    stripped = []
    for region in regions:
        ops = []
        for op in region.ops:
            op = substitute(op, same)
            if op.kind in _FREE:
                same[op.result] = op.operands[0]
            else:
                ops.append(op)
        outputs = tuple(same.get(value, value) for value in region.outputs)
        stripped.append(replace(region, ops=tuple(ops), outputs=outputs))
    return stripped, same


class _Function:
    def __init__(
        self,
        out: Lines,
        region: Region,
        reserved: frozenset[str],
        saved: Sequence[Value],
        inherited: dict[Value, str],
    ) -> None:
        self.out, self.producers = out, region.producers()
        self.uses = Counter([*region.used(), *saved])
        self.inlined = choose_inlined(region, saved)
        self.statements = [op for op in region.ops if self.inlined.isdisjoint(op.results)]
        last_use = {
            v: now for now, op in enumerate(self.statements) for v in self._reads(op.operands)
        }
        last_use |= dict.fromkeys(self._reads([*region.outputs, *saved]), len(self.statements))
        # Two parameters may not share a name, even if the first is never read.
        last_use |= {value: last_use.get(value, 0) for value in (*inherited, *region.inputs)}
        self.variables = Variables(reserved, last_use)
        for value, name in inherited.items():
            self.variables.bind(value, name)
        for value in region.inputs:
            self.variables.choose(value, None, -1, "dy" if inherited else "x")

    def _reads(self, values: Sequence[Value]) -> Iterator[Value]:
        for value in values:
            yield from (
                self._reads(self.producers[value].operands) if value in self.inlined else [value]
            )

    def _operand(self, value: Value) -> Expr:
        if value in self.inlined:
            return expression(self.producers[value], self._operand)
        return Expr(self.variables.names[value])

    def text(self, value: Value) -> str:
        return self._operand(value).text

    def body(self) -> None:
        line: tuple[str, int] | None = None
        for now, op in enumerate(self.statements):
            origin = op.origin
            if origin.file and line != (origin.file, origin.line) and op.kind != "all_reduce":
                line = origin.file, origin.line
                self.out.comment(f"{origin.file}:{origin.line}  {origin.text}")
            if operators.is_random(op):
                coordinates = "".join(f", {axis}.index" for axis in _split_axes(op))
                self.out.add(f"seeds.use({op.stream}{coordinates})")
            if op.kind == "all_reduce":
                self._all_reduce(op, now)
            else:
                self._assign(op, now)

    def _assign(self, op: Op, now: int) -> None:
        value = expression(op, self._operand).text
        if not op.results:
            self.out.add(value)
            return
        results = iter(op.results)
        names = [self._target(next(results), op, now) if has else "_" for has in returned(op)]
        self.out.add(f"{_unpacked(names) if returns_sequence(op) else names[0]} = {value}")
        if op.kind in ("linear", "lookup") and (layout := _layout(op.result)):
            self.out.remark(layout)

    def _target(self, result: Value, op: Op, now: int) -> str:
        return (
            self.variables.choose(result, op, now, op.kind.removeprefix("native_"))
            if self.uses[result]
            else "_"
        )

    def _all_reduce(self, op: Op, now: int) -> None:
        value, axis = op.args
        name = self.text(value)
        if self.uses[value] == 1 and self._is_private(value):
            self.variables.bind(op.result, name)
        else:
            copy = f"{name}.clone(memory_format=torch.contiguous_format)"
            name = self.variables.choose(op.result, op, now, name)
            self.out.add(f"{name} = {copy}")
        self.out.add(f"dist.all_reduce({name}, group={axis}.group)")

    def _is_private(self, value: Value) -> bool:
        """Whether a tensor is contiguous and shares its memory with no other."""
        op = self.producers.get(value)
        if op is not None and op.kind == "add":
            return all(map(self._is_private, op.operands))
        return op is not None and op.kind in ("linear", "lookup")


def _layout(value: Value) -> str:
    for axis, placement in value.type.placements:
        if placement is PARTIAL:
            return f"partial sum over {axis}"
        if isinstance(placement, Shard):
            sizes = [str(size) for size in value.type.global_shape]
            sizes[placement.dim] += f" / {axis}"
            return f"[{', '.join(sizes)}]"
    return ""
