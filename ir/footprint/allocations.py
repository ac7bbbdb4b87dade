"""The storage behind every value of a block, and how many bytes are live as its code runs."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from shardwright.ir import dispatch, operators
from shardwright.ir.builder import substitute
from shardwright.ir.chunks import Loop, loop_in
from shardwright.ir.footprint.kernels import allocate
from shardwright.ir.footprint.overwrites import overwritten
from shardwright.ir.footprint.tensors import Storage, Tensor, fresh
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.strategy import DeviceKind


def without_free_operators(regions: Iterable[Region]) -> tuple[list[Region], dict[Value, Value]]:
    """The regions as they are emitted, and the value that stands for each one that is gone."""
    same: dict[Value, Value] = {}
    stripped = []
    for region in regions:
        ops = []
        for op in region.ops:
            op = substitute(op, same)
            if op.kind in operators.FREE:
                same[op.result] = op.operands[0]
            else:
                ops.append(op)
        outputs = tuple(same.get(value, value) for value in region.outputs)
        stripped.append(replace(region, ops=tuple(ops), outputs=outputs))
    return stripped, same


def reduced_in_place(regions: Sequence[Region]) -> set[Op]:
    """The all-reduces whose operand is contiguous, and shares its memory with no other tensor."""
    uses = Counter(value for region in regions for value in region.used())
    producers = {value: op for region in regions for value, op in region.producers().items()}

    def is_private(value: Value) -> bool:
        op = producers.get(value)
        if op is not None and op.kind == "add":
            return all(map(is_private, op.operands))
        return op is not None and op.kind in ("linear", "lookup", "join_chunks", "combine_rows")

    reductions = (op for region in regions for op in region.ops if op.kind == "all_reduce")
    return {op for op in reductions if uses[op.args[0]] == 1 and is_private(op.args[0])}


class Allocations:
    """What a block's phases allocate on one device. It does not depend on the order they run in."""

    def __init__(self, regions: Sequence[Region], device: DeviceKind) -> None:
        self._tensors: dict[Value, Tensor] = {}
        self.scratch: dict[Op, int] = {}
        in_place, overwrites = reduced_in_place(regions), overwritten(regions)
        loads = dispatch.routed(op for region in regions for op in region.ops)
        for region in regions:
            self._tensors.update({value: fresh(value) for value in region.inputs})
            for op in region.ops:
                if op in in_place:
                    results, self.scratch[op] = [self._tensors[op.args[0]]], 0
                else:
                    results, self.scratch[op] = allocate(op, self._tensors, device)
                if op in overwrites:
                    results[-1] = self._tensors[op.args[overwrites[op]]]
                self._tensors.update(zip(op.results, results, strict=True))
                if loads:
                    self._allow_uneven_routing(op, loads)

    def _allow_uneven_routing(self, op: Op, loads: Mapping[Value, float]) -> None:
        """Types have the rows of even routing. What is made for them grows by their load."""
        if load := max((loads.get(x, 0) for x in (*op.operands, *op.results)), default=0):
            self.scratch[op] = math.ceil(load * self.scratch[op])
            made = set(self.storages(value for value in op.results if value in loads))
            for storage in made.difference(self.storages(op.operands)):
                storage.nbytes = math.ceil(load * storage.nbytes)

    def storage(self, value: Value) -> Storage | None:
        return self._tensors[value].storage

    def storages(self, values: Iterable[Value]) -> tuple[Storage, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.storage, values))))

    def nbytes(self, values: Iterable[Value]) -> int:
        return sum(storage.nbytes for storage in self.storages(values))

    def peak(self, region: Region, inherited: Collection[Value], saved: Collection[Value]) -> int:
        """The most bytes that are live in a phase which frees each value at its last use."""
        loop = loop_in(region)
        last_use = last_uses([(op, op.operands) for op in region.ops], loop)
        last_use |= dict.fromkeys([*region.inputs, *region.outputs, *saved], len(region.ops))
        live = {*region.inputs, *inherited}
        peak = self.nbytes(live)
        for now, op in enumerate(region.ops):
            live = {value for value in live if last_use.get(value, -1) >= now}
            live.update(op.results, loop.totals if loop and op is loop.ops[0] else ())
            peak = max(peak, self.nbytes(live) + self.scratch[op])
        return peak


def last_uses(steps: Sequence[tuple[Op, Iterable[Value]]], loop: Loop | None) -> dict[Value, int]:
    """The last step that reads each value. A loop reads what it is given until its last turn."""
    end = max((now for now, (op, _) in enumerate(steps) if loop and op in loop.ops), default=0)
    last_use = dict.fromkeys(loop.totals if loop else (), end)
    for now, (op, reads) in enumerate(steps):
        is_inside = loop is not None and op in loop.ops
        for value in reads:
            last_use[value] = end if loop and is_inside and value not in loop.locals else now
    return last_use
