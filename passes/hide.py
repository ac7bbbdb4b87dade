"""Hide collectives: one inside a block runs under the products that do not depend on it."""

from dataclasses import dataclass, replace

from shardwright.ir import operators
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Block, Graph, Op, Region, Value
from shardwright.passes.base import Pass
from shardwright.passes.costs import is_product


@dataclass(frozen=True)
class HideCollectives(Pass[Graph, Graph]):
    """A collective becomes a start and a `wait` where a product can stand between the two.

    So an input's gradient is summed under the weight's gradient, and a saved slice is gathered
    under the input's gradient. Collectives keep their order, and one is in flight at a time.
    """

    name = "hide-collectives"
    requires = frozenset({"backward"})
    precedes = frozenset({"schedule"})

    def apply(self, graph: Graph) -> Graph:
        blocks = {
            name: Block(block.name, {phase: _hide(body) for phase, body in block.phases.items()})
            for name, block in graph.blocks.items()
        }
        return replace(graph, blocks=blocks)


def _hide(region: Region) -> Region:
    collectives = [op for op in region.ops if op.kind in operators.COLLECTIVES]
    fixed = {op for op in region.ops if op.kind in operators.COMMUNICATING}
    fixed.update(loop.ops if (loop := loop_in(region)) else ())
    ops = list(region.ops)
    for collective in (op for op in collectives if not (loop and op in loop.ops)):
        place = ops.index(collective)
        first, feeding = _earliest_start(ops, place, fixed)
        last = _latest_wait(ops, place, fixed)
        cover = [op for op in ops[first:last] if op is not collective and op not in feeding]
        if any(map(is_product, cover)):
            start, wait = _split(collective)
            ops[first:last] = *feeding, start, *cover, wait
            fixed |= {start, wait}
    return replace(region, ops=tuple(ops))


def _earliest_start(ops: list[Op], place: int, fixed: set[Op]) -> tuple[int, list[Op]]:
    """Where the collective at `place` can start, and the operators that must move up with it.

    One whose result is larger than its operand passes a single product, since it holds memory.
    """
    collective = ops[place]
    grows = collective.result.type.nbytes > collective.args[0].type.nbytes
    needed, first, passed = set(collective.operands), place, []
    for index in reversed(range(place)):
        op = ops[index]
        is_needed = not needed.isdisjoint(op.results)
        if op in fixed or (is_needed and not _is_movable(op)):
            break
        if is_needed:
            needed.update(op.operands)
            passed.append(op)
        elif is_product(op):
            first = index
            if grows:
                break
    return first, [op for op in ops[first:place] if op in passed]


def _is_movable(op: Op) -> bool:
    """Views, casts, the sums of partial gradients, and the sorting of rows for their way back."""
    return op.kind in ("add", "group_by_sender") or (operators.may_alias(op) and not op.regions)


def _latest_wait(ops: list[Op], place: int, fixed: set[Op]) -> int:
    """Just after the last product that can run before the result is read."""
    last = place + 1
    for index, op in enumerate(ops[last:], start=last):
        if op in fixed or ops[place].result in op.operands:
            break
        if is_product(op):
            last = index + 1
    return last


def _split(collective: Op) -> tuple[Op, Op]:
    pending = Value(collective.result.type, collective.result.name)
    start = replace(collective, kwargs={**collective.kwargs, "async_op": True}, results=(pending,))
    held = (pending, *operators.borrowed_by(start))
    return start, Op("wait", held, {}, collective.results, collective.origin)
