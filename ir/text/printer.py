"""IR to text. It also prints IR that the verifier would reject, which is when dumps matter most."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from shardwright.ir.graph import DEVICE, Block, Call, Graph, Op, Origin, Region, Value
from shardwright.ir.program import Message, Program, Run, Stage, StartExchange, WaitExchange
from shardwright.ir.syncs import sync_reason
from shardwright.ir.text.vocabulary import DTYPE_NAMES, NAMED_BY_FIRST_FIELD, record_name, spell
from shardwright.ir.types import Placement, Shard, TensorType, Tiling

Lines = Iterable[str]
_RECURRING = (Run, StartExchange, WaitExchange, Message)


def format_ir(ir: Graph | Program, *, origins: bool = True) -> str:
    """The text that `parse_ir` reads back. `origins=False` leaves out modules and source lines."""
    sections = list(_graph(ir if isinstance(ir, Graph) else ir.graph, origins))
    if isinstance(ir, Program):
        sections.append([f"micro_batches {ir.micro_batches}"])
        if ir.split_messages is not None:
            sections.append([f"split_messages {spell(ir.split_messages)}"])
        sections += [format_stage(index, stage) for index, stage in enumerate(ir.stages)]
        if ir.evaluation:
            nested = format_ir(ir.evaluation, origins=origins).split("\n")
            sections.append(_braces("evaluation", filter(None, nested)))
    paragraphs = ("".join(f"{line}\n" for line in section) for section in sections)
    return "\n".join(filter(None, paragraphs))


def format_type(type: TensorType) -> str:
    text = f"{DTYPE_NAMES[type.dtype]}[{','.join(map(str, type.shape))}]"
    placements = ", ".join(f"{spell(axis)}: {_placement(p)}" for axis, p in type.placements)
    return f"{text}{{{placements}}}" if placements else text


def format_record(record: Any) -> str:
    """An instruction or a message on one line: leading strings by position, the rest by name."""
    # A step's records recur in each pass's dump. Equal sweeps, though, may run in either direction.
    return _recurring_record(record) if type(record) in _RECURRING else _record(record)


def _record(record: Any) -> str:
    arguments, is_leading = [], True
    for name, default in _defaults(record.__class__):
        value = getattr(record, name)
        is_explicit = name != "body" and (default is MISSING or value != default)
        is_leading = is_leading and is_explicit and isinstance(value, str)
        if is_explicit:
            arguments.append(spell(value) if is_leading else f"{name}={_field(value)}")
    name = arguments.pop(0) if type(record) in NAMED_BY_FIRST_FIELD else record_name(type(record))
    return f"{name}({', '.join(arguments)})"


@cache
def _defaults(record: Any) -> tuple[tuple[str, Any], ...]:
    return tuple((field.name, field.default) for field in fields(record))


_recurring_record = lru_cache(maxsize=2**16)(_record)


def _graph(graph: Graph, origins: bool) -> Iterator[Lines]:
    if graph.mesh.axes:
        yield [" ".join(["mesh", *(f"{spell(axis)}={size}" for axis, size in graph.mesh.sizes)])]
    yield [
        f"{p.role} {spell(p.name)}: {format_type(p.type)}"
        + f" muon {p.muon_steps}" * (p.muon_steps > 0)
        for p in graph.parameters.values()
    ]
    if graph.constants.inputs or graph.constants.ops or graph.constants.outputs:
        yield _BlockPrinter(origins).region("constants", graph.constants)
    for block in graph.blocks.values():
        yield _BlockPrinter(origins).block(block)
    yield [line for call in graph.calls for line in _call(call)]


class _BlockPrinter:
    """Names the values of one block: `%x`, then `%x#1` for the same hint, and `%0` for none."""

    def __init__(self, origins: bool) -> None:
        self.origins = origins
        self.names: ChainMap[Value, str] = ChainMap()
        self.hints: Counter[str] = Counter()

    def block(self, block: Block) -> Lines:
        phases = [line for item in block.phases.items() for line in self.region(*item)]
        return _braces(f"block {spell(block.name)}", phases)

    def region(self, label: str, region: Region) -> Lines:
        head = f"{label}({self.definitions(region.inputs)})" if region.inputs else label
        lines: list[str] = []
        origin = Origin()
        for op in region.ops:
            if self.origins and op.origin != origin:
                origin = op.origin
                lines.append(_origin(origin))
            lines += self.op(op)
        if region.outputs:
            lines.append(f"return {', '.join(map(self.argument, region.outputs))}")
        return _braces(head, lines)

    def op(self, op: Op) -> Lines:
        arguments = [self.argument(arg) for arg in op.args]
        arguments += [f"{spell(name)}={self.argument(arg)}" for name, arg in op.kwargs.items()]
        head = f"{spell(op.kind)}({', '.join(arguments)})"
        if op.results:
            head = f"{self.definitions(op.results)} = {head}"
        if op.stream is not None:
            head += f" stream={op.stream}"
        if not op.regions:
            return [head]
        # Two operators may hold the same regions, whose values are then defined twice.
        self.names = self.names.new_child()
        regions = [line for region in op.regions for line in self.region("region", region)]
        self.names = self.names.parents
        return _braces(head, regions)

    def definitions(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.define(value)}: {format_type(value.type)}" for value in values)

    def define(self, value: Value) -> str:
        if value not in self.names.maps[0]:
            number = self.hints[value.name]
            self.hints[value.name] += 1
            suffix = f"#{number}" if number else ""
            self.names[value] = f"%{spell(value.name)}{suffix}" if value.name else f"%{number}"
        return self.names[value]

    def argument(self, arg: Any) -> str:
        match arg:
            case Value():
                return self.names.get(arg) or self.define(arg)
            case tuple():
                return _tuple([self.argument(item) for item in arg])
            case None | bool() | int() | float() | str():
                return repr(arg)
            case complex():
                return f"{arg.real}{arg.imag:+}j"
            case torch.dtype():
                return DTYPE_NAMES[arg]
            case Tiling():
                return _tiling(arg)
            case _ if arg is DEVICE:
                return DEVICE.value
        raise TypeError(f"an operator cannot hold the {type(arg).__name__} {arg!r}")


def _placement(placement: Placement) -> str:
    if isinstance(placement, Shard):
        return f"shard({placement.dim}, {_tiling(placement.tiling)})"
    return placement.value


def _tiling(tiling: Tiling) -> str:
    """A product that comes to the dimension's true size: `3x2x(256+64+64)`."""
    repeats = f"{tiling.repeats}x" if tiling.repeats != 1 else ""
    widths = "+".join(map(str, tiling.widths))
    return f"{repeats}{tiling.units}x{widths if len(tiling.widths) == 1 else f'({widths})'}"


def _origin(origin: Origin) -> str:
    words = ["@", spell(origin.module)] if origin.module else ["@"]
    if origin.file or origin.line or origin.text:
        text = f" {origin.text!r}" if origin.text else ""
        words.append(f"({spell(origin.file)}:{origin.line}{text})")
    return " ".join(words)


def _call(call: Call) -> Lines:
    options = _options(_explicit_fields(call, skip=("name", "block", "weights", "scalars")))
    head = " ".join([f"call {spell(call.name)}: {spell(call.block)}", *options])
    prefix = f"{call.module}." if call.module else ""
    bindings = [
        f"weight {spell(local)}" + ("" if name == prefix + local else f" = {spell(name)}")
        for local, name in call.weights.items()
    ]
    bindings += [f"scalar {spell(name)} = {value!r}" for name, value in call.scalars.items()]
    return _braces(head, bindings) if bindings else [head]


def format_stage(index: int, stage: Stage) -> Lines:
    lines: list[str] = []
    for bucket in stage.buckets:
        options = _options(_explicit_fields(bucket, skip=("name", "parameters")))
        head = " ".join([f"bucket {spell(bucket.name)}", *options])
        lines += _braces(head, map(spell, bucket.parameters))
    lines += _records(stage, stage.routines)
    lines += _braces("step", _records(stage, stage.step))
    return _braces(f"stage {index}", lines)


def _records(stage: Stage, records: Iterable[Any]) -> Lines:
    for record in records:
        if hasattr(record, "body"):
            yield from _braces(format_record(record), _records(stage, record.body))
        elif reason := sync_reason(stage, record):
            yield f"{format_record(record)}  // sync: {reason}"
        else:
            yield format_record(record)


def _explicit_fields(record: Any, *, skip: tuple[str, ...]) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return {
        name: getattr(record, name)
        for name, default in _defaults(record.__class__)
        if name not in skip and (default is MISSING or getattr(record, name) != default)
    }


def _options(values: dict[str, Any]) -> list[str]:
    return [f"{name}={_field(value)}" for name, value in values.items()]


def _field(value: Any) -> str:
    if isinstance(value, int):
        return repr(value)
    if isinstance(value, str):
        return spell(value)
    if isinstance(value, tuple):
        return _tuple([_field(item) for item in value])
    return format_record(value) if is_dataclass(value) else repr(value)


def _tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _braces(head: str, body: Lines) -> list[str]:
    lines = [f"  {line}" for line in body]
    return [f"{head} {{", *lines, "}"] if lines else [f"{head} {{}}"]
