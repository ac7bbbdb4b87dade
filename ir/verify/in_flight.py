"""Checks on a block's started collectives: each is awaited once, and left alone until then."""

from shardwright.ir import operators
from shardwright.ir.chunks import loop_in
from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.graph import Block, Op, Value


def verify_in_flight(block: Block) -> None:
    pending: set[Value] = set()
    viewed: dict[Value, Value] = {}
    for phase, region in block.phases.items():
        where, looped = f"{block.name}.{phase}", loop.ops if (loop := loop_in(region)) else ()
        in_flight: dict[Value, Op] = {}
        for index, op in enumerate(region.ops):
            if problem := _problem(op, in_flight, pending, viewed):
                raise VerificationError(f"{where}, operator {index} ({op.kind}): {problem}")
            if op.kind == "wait":
                del in_flight[op.args[0]]
            elif operators.is_started(op):
                if op in looped:
                    raise VerificationError(f"{where}: its {op.kind} starts in a loop")
                in_flight[op.result] = op
                pending.add(op.result)
            elif op.operands and operators.may_alias(op):
                viewed |= dict.fromkeys(op.results, viewed.get(op.operands[0], op.operands[0]))
        for start in in_flight.values():
            raise VerificationError(f"{where}: its {start.kind} is never awaited")
        if not pending.isdisjoint(region.outputs):
            raise VerificationError(f"{where}: it returns a collective's buffer, not its result")


def _problem(
    op: Op, in_flight: dict[Value, Op], pending: set[Value], viewed: dict[Value, Value]
) -> str | None:
    """`pending` has the buffers of all starts so far, and `viewed` what each view is a view of."""
    if op.kind == "wait":
        buffer, *borrowed = op.args
        if buffer not in in_flight:
            return "waits for a collective that is not in flight"
        if tuple(borrowed) != operators.borrowed_by(in_flight[buffer]):
            return "does not keep what the collective sends alive"
        return None if op.result.type == buffer.type else f"must give {buffer.type}"
    if not pending.isdisjoint(op.operands):
        return "reads a collective's buffer instead of the result of its wait"
    if in_flight and op.kind in operators.COMMUNICATING:
        return "another collective is still in flight"
    if in_flight and op.kind in operators.OVERWRITES:
        written = op.args[operators.OVERWRITES[op.kind]]
        sent = (x for start in in_flight.values() for x in operators.borrowed_by(start))
        if viewed.get(written, written) in {viewed.get(x, x) for x in sent}:
            return "overwrites what a collective is still sending"
    return None
