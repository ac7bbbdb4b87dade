"""A function's statements, and where it must drop dead variables to keep to its planned peak.

`ir.footprint` plans a phase as if each value were freed at its last use. Python frees it when its
variable is bound again or deleted, and an inlined value is computed later than the IR has it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shardwright.ir import operators
from shardwright.ir.chunks import Loop, loop_in
from shardwright.ir.footprint.allocations import Allocations, last_uses
from shardwright.ir.graph import Op, Region, Value

_SLACK = 1 / 200
"""The share of the peak that is not worth a `del`."""


@dataclass(frozen=True)
class Statement:
    ops: tuple[Op, ...]
    """In the order of evaluation: those of inlined values, and last its own."""
    reads: tuple[Value, ...]
    """The values that it takes from variables."""

    @property
    def op(self) -> Op:
        return self.ops[-1]


class Body:
    """A region as statements, for one choice of inlined values."""

    def __init__(self, region: Region, inlined: Collection[Value], saved: Sequence[Value]) -> None:
        self.inlined, self.producers = frozenset(inlined), region.producers()
        self.loop: Loop | None = loop_in(region)
        own = [op for op in region.ops if self.inlined.isdisjoint(op.results)]
        self.statements = [self._statement(op) for op in own]
        self.last_use = last_uses([(s.op, s.reads) for s in self.statements], self.loop)
        self.last_use |= dict.fromkeys([*region.outputs, *saved], len(own))

    def is_looped(self, statement: Statement) -> bool:
        return self.loop is not None and statement.op in self.loop.ops

    def _statement(self, op: Op) -> Statement:
        ops = tuple(self._evaluated(op))
        reads = (value for inner in ops for value in inner.operands if value not in self.inlined)
        return Statement(ops, tuple(reads))

    def _evaluated(self, op: Op) -> Iterator[Op]:
        for operand in op.operands:
            if operand in self.inlined:
                yield from self._evaluated(self.producers[operand])
        yield op


class Ceiling:
    """The planned peak of a phase on each device, and what its statements may do below that."""

    def __init__(
        self,
        devices: Sequence[Allocations],
        region: Region,
        inherited: Collection[Value],
        saved: Sequence[Value],
    ) -> None:
        self._region, self._inherited, self._saved = region, inherited, saved
        self._peaks = {device: device.peak(region, inherited, saved) for device in devices}

    def body(self, inlined: Collection[Value]) -> Body:
        """The statements, with as many of these values inlined as the peak allows."""
        body = Body(self._region, inlined, self._saved)
        while excess := self._excess(body):
            fewer = [
                Body(self._region, body.inlined - {value}, self._saved)
                for value in self._put_off(body, min(excess))
            ]
            body = min(fewer, key=lambda other: sum(self._excess(other).values()))
        return body

    def is_exceeded(self, body: Body, statement: Statement, held: Collection[Value]) -> bool:
        return self._over(body, statement, held) > 0

    def worth_deleting(
        self, dead: Mapping[str, Sequence[Value]], live: Collection[Value]
    ) -> list[str]:
        """Of these variables, those that keep more than trifles alive."""
        names: set[str] = set()
        for device, peak in self._peaks.items():
            needed = device.storages([*self._region.inputs, *live])
            held = device.storages(value for values in dead.values() for value in values)
            left, freed = peak * _SLACK, set()
            for storage in sorted(held, key=lambda storage: storage.nbytes):
                if storage not in needed and (left := left - storage.nbytes) < 0:
                    freed.add(storage)
            names.update(name for name in dead if freed.intersection(device.storages(dead[name])))
        return [name for name in dead if name in names]

    def _excess(self, body: Body) -> dict[int, int]:
        """By how much each statement exceeds the peak, even with no dead variable left."""
        live, excess = set(self._inherited), {}
        for now, statement in enumerate(body.statements):
            live = {value for value in live if body.last_use.get(value, -1) >= now}
            if over := self._over(body, statement, live):
                excess[now] = over
            live.update(statement.op.results)
        return excess

    def _over(self, body: Body, statement: Statement, held: Collection[Value]) -> int:
        totals = body.loop.totals if body.loop and body.is_looped(statement) else ()
        live, over = {*self._region.inputs, *held, *totals}, 0
        for op in statement.ops:
            live.update(op.results)
            for device, peak in self._peaks.items():
                over = max(
                    over, device.nbytes(live) + device.scratch[op] - int(peak * (1 + _SLACK))
                )
            live.difference_update(body.inlined.intersection(op.operands))
        return over

    def _put_off(self, body: Body, now: int) -> list[Value]:
        """The inlined values that the IR computes before a statement, and the code does not."""
        earlier = self._region.ops[: self._region.ops.index(body.statements[now].op)]
        pending = {op for statement in body.statements[now:] for op in statement.ops[:-1]}
        return [op.result for op in earlier if op in pending and op.kind not in operators.LEAVES]
