"""The body of one function of blocks.py."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import get_args

from shardwright.backends.pytorch.expressions import CHUNK, chunk_of, expression
from shardwright.backends.pytorch.source import WIDTH, Expr, Lines, call, tuple_of
from shardwright.backends.pytorch.statements import Ceiling, Statement
from shardwright.backends.pytorch.variables import (
    Variables,
    choose_inlined,
    returned,
    returns_sequence,
)
from shardwright.ir import operators
from shardwright.ir.chunks import Loop
from shardwright.ir.footprint.allocations import Allocations, reduced_in_place
from shardwright.ir.footprint.overwrites import overwritten
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.strategy import DeviceKind
from shardwright.ir.types import LOCAL, PARTIAL, Shard

WORK = "work"
"""The variable that holds the collective in flight."""
_UNQUOTED = ("all_reduce", "wait")


class BlockMemory:
    """What a block's regions allocate. The same code runs on every device, so each one counts."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.devices = [Allocations(regions, device) for device in get_args(DeviceKind)]
        self.reduced_in_place = reduced_in_place(regions)
        self.overwritten = overwritten(regions)


class Function:
    def __init__(
        self,
        out: Lines,
        memory: BlockMemory,
        region: Region,
        reserved: frozenset[str],
        saved: Sequence[Value],
        inherited: dict[Value, str],
    ) -> None:
        self.out, self.memory = out, memory
        self.uses = Counter([*region.used(), *saved])
        self.ceiling = Ceiling(memory.devices, region, inherited, saved)
        reused = {op.args[position] for op, position in memory.overwritten.items()}
        self.body = self.ceiling.body(choose_inlined(region, saved, reused))
        # Two parameters may not share a name, even if the first is never read.
        last_use = dict.fromkeys([*inherited, *region.inputs], 0) | self.body.last_use
        reserved |= {WORK} if any(map(operators.is_started, region.ops)) else set()
        self.variables = Variables(
            reserved | {CHUNK, "start"} if self.body.loop else reserved, last_use
        )
        self.held: dict[str, Sequence[Value]] = {"saved": list(inherited)}
        """What each variable keeps alive. The caller holds the inputs in any case."""
        for value, name in inherited.items():
            self.held[self.variables.bind(value, name)] = [value]
        for value in region.inputs:
            self.variables.choose(value, None, -1, "dy" if inherited else "x")
        self.line: tuple[str, int] | None = None

    def text(self, value: Value) -> str:
        return self._operand(value).text

    def write(self) -> None:
        numbered = enumerate(self.body.statements)
        for is_looped, group in groupby(numbered, lambda item: self.body.is_looped(item[1])):
            if is_looped and self.body.loop:
                self._loop(self.body.loop, list(group))
                continue
            for now, statement in group:
                self._statement(statement, now)

    def _operand(self, value: Value) -> Expr:
        if value in self.body.inlined:
            return self._expression(self.body.producers[value])
        return Expr(self.variables.names[value])

    def _expression(self, op: Op) -> Expr:
        return expression(op, self._operand, self.memory.overwritten.get(op))

    def _loop(self, loop: Loop, statements: Sequence[tuple[int, Statement]]) -> None:
        first, last = statements[0][0], statements[-1][0]
        self._delete_dead(first)
        for total in loop.totals:
            op = self.body.producers[total]
            make = "torch.zeros" if op.kind == "sum_chunks" else "torch.empty"
            empty = call(make, total.shape, dtype=total.dtype, device=Expr("device"))
            self.out.add(f"{self._target(total, op, first - 1)} = {empty.text}")
        with self.out.suite(f"for start in range(0, {loop.length}, {loop.size})"):
            self.out.add(f"{CHUNK} = slice(start, start + {loop.size})")
            for now, statement in statements:
                self._statement(statement, now, loop)
            self._delete_dead(last + 1, loop)

    def _statement(self, statement: Statement, now: int, loop: Loop | None = None) -> None:
        held = [value for values in self.held.values() for value in values]
        if self.ceiling.is_exceeded(self.body, statement, held):
            self._delete_dead(now, loop)
        op = statement.op
        origin = op.origin
        if origin.file and self.line != (origin.file, origin.line) and op.kind not in _UNQUOTED:
            self.line = origin.file, origin.line
            self.out.comment(f"{origin.file}:{origin.line}  {origin.text}")
        if operators.is_random(op):
            coordinates = "".join(f", {axis}.index" for axis in split_axes(op))
            self.out.add(f"seeds.use({op.stream}{coordinates})")
        if op.kind == "all_reduce":
            self._all_reduce(op, now)
        elif operators.is_started(op):
            self._start(op, expression(op, self._operand).text)
        elif op.kind == "wait":
            self._wait(op, now)
        elif op.kind == "sum_chunks":
            self.out.add(f"{self.text(op.result)} += {self.text(op.args[0])}")
        elif op.kind == "join_chunks":
            part = chunk_of(self._operand(op.result), op.args[1])
            self.out.add(f"{part.text} = {self.text(op.args[0])}")
        else:
            self._assign(op, now)

    def _is_live(self, value: Value, now: int) -> bool:
        return self.body.last_use.get(value, -1) >= now

    def _delete_dead(self, now: int, loop: Loop | None = None) -> None:
        """A loop deletes only its own variables: a second turn would not find any other."""
        dead = {
            name: values
            for name, values in self.held.items()
            if name == "saved" or not any(self._is_live(value, now) for value in values)
            if loop is None or loop.locals.issuperset(values)
        }
        live = [value for name in self.held if name not in dead for value in self.held[name]]
        if names := self.ceiling.worth_deleting(dead, live):
            plain = ", ".join(names)
            self.out.add(f"del {plain if len(plain) <= WIDTH - 12 else tuple_of(names)}")
            self.held = {name: values for name, values in self.held.items() if name not in names}

    def _assign(self, op: Op, now: int) -> None:
        value = self._expression(op).text
        if not op.results:
            self.out.add(value)
            return
        results = iter(op.results)
        names = [self._target(next(results), op, now) if has else "_" for has in returned(op)]
        self.out.add(f"{unpacked(names) if returns_sequence(op) else names[0]} = {value}")
        if op.kind in ("linear", "lookup", "grouped_linear", "combine_rows") and (
            layout := _layout(op.result)
        ):
            self.out.remark(layout)

    def _target(self, result: Value, op: Op, now: int) -> str:
        fallback = op.kind.removeprefix("native_")
        name = self.variables.choose(result, op, now, fallback) if self.uses[result] else "_"
        self.held[name] = [result]
        return name

    def _all_reduce(self, op: Op, now: int) -> None:
        value, axis = op.args
        name = self.text(value)
        if op in self.memory.reduced_in_place:
            self.variables.bind(op.result, name)
        else:
            copy = f"{name}.clone(memory_format=torch.contiguous_format)"
            name = self.variables.choose(op.result, op, now, name)
            self.out.add(f"{name} = {copy}")
        self.held[name] = [op.result]
        if operators.is_started(op):
            self._start(op, f"dist.all_reduce({name}, group={axis}.group, async_op=True)")
        else:
            self.out.add(f"dist.all_reduce({name}, group={axis}.group)")

    def _start(self, op: Op, text: str) -> None:
        self.out.add(f"{WORK} = {text}")
        self.held[WORK] = [op.result]

    def _wait(self, op: Op, now: int) -> None:
        buffer = op.args[0]
        if self.body.producers[buffer].kind == "all_reduce":
            self.held[self.variables.bind(op.result, self.text(buffer))] = [op.result]
            self.out.add(f"{WORK}.wait()")
        else:
            self.out.add(f"{self._target(op.result, op, now)} = {WORK}.wait()")
            del self.held[WORK]  # Unlike torch's handle, that of `shards` lets go of its tensors.


def split_axes(op: Op) -> list[str]:
    placements = op.results[0].type.placements
    return [axis for axis, where in placements if isinstance(where, Shard) or where is LOCAL]


def unpacked(names: Sequence[str]) -> str:
    plain = ", ".join(names)
    return plain if len(names) > 1 and len(plain) <= 80 else tuple_of(names)


def _layout(value: Value) -> str:
    for axis, placement in value.type.placements:
        if placement is PARTIAL:
            return f"partial sum over {axis}"
        if isinstance(placement, Shard):
            sizes = [str(size) for size in value.type.global_shape]
            sizes[placement.dim] += f" / {axis}"
            return f"[{', '.join(sizes)}]"
    return ""
