"""Which values of a block get a variable, and what it is called."""

from collections import Counter
from collections.abc import Collection, Container, Iterator
from itertools import accumulate, count

from shardwright.backends.pytorch.expressions import expression
from shardwright.backends.pytorch.source import Expr, identifier
from shardwright.ir import aten, operators, paths
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Op, Region, Value

_LONGEST_INLINED = 64
_LONGEST_NAME = 18
_PLACED = operators.COMMUNICATING | operators.CHUNK_TOTALS | {"wait"}
_VIEWS = frozenset(
    {"reshape", "transpose", "permute", "unsqueeze", "expand", "slice", "select", "take_chunk"}
)


def stands_alone(op: Op) -> bool:
    """Whether an operator needs a statement of its own: its place matters, or it is unpacked."""
    is_placed = op.kind in _PLACED or operators.is_random(op)
    return is_placed or len(op.results) != 1 or returns_sequence(op)


def returned(op: Op) -> list[bool]:
    """For each item that the call returns, whether it is a result and not None."""
    if not operators.is_aten(op.kind):
        return [True] * len(op.results)
    return [item is not None for item in aten.returns(op.kind, op.args, op.kwargs)]


def returns_sequence(op: Op) -> bool:
    return len(returned(op)) > 1 or (operators.is_aten(op.kind) and aten.returns_list(op.kind))


def choose_inlined(
    region: Region, kept: Collection[Value], reused: Container[Value] = ()
) -> set[Value]:
    """The values that are written out where they are used. `kept` must have a variable."""
    uses = Counter(region.used())
    users = region.users()
    looped = loop.ops if (loop := loop_in(region)) else ()
    # What stands between a start and its wait must be computed there.
    edges = (op.kind == "wait" or operators.is_started(op) for op in region.ops)
    stretch = dict(zip(region.ops, accumulate(edges, initial=0), strict=False))
    texts: dict[Value, Expr] = {}
    inlined: set[Value] = set()

    def operand(value: Value) -> Expr:
        return texts[value] if value in inlined else Expr(value.name or "temporary")

    for op in region.ops:
        if stands_alone(op):
            continue
        value = op.result
        texts[value] = expression(op, operand)
        if op.kind in operators.LEAVES and value not in kept:
            inlined.add(value)
        elif uses[value] == 1 and users[value] and value not in kept:
            (user,) = users[value]
            same_line = (user.origin.file, user.origin.line) == (op.origin.file, op.origin.line)
            is_near = same_line and stretch[op] == stretch[user]
            minor = (is_near or op.kind in _VIEWS) and (op in looped) == (user in looped)
            if minor and user.kind != "all_reduce" and len(texts[value].text) <= _LONGEST_INLINED:
                inlined.add(value)
    return _made_on_time(region, inlined, reused)


def _made_on_time(region: Region, inlined: set[Value], reused: Container[Value]) -> set[Value]:
    """A buffer that a later result takes over is made where the memory plan has it."""
    statement_of: dict[Value, Op | None] = {}
    following = None
    for op in reversed(region.ops):
        statement = op if inlined.isdisjoint(op.results) else statement_of.get(op.result)
        is_late = statement not in (op, following) and not operators.may_alias(op)
        if statement is op or (is_late and op.result in reused):
            inlined.difference_update(op.results)
            statement = following = op
        statement_of.update(dict.fromkeys(op.operands, statement))
    return inlined


class Variables:
    """Names for one function. A name is used again once its value is dead, as people write."""

    def __init__(self, reserved: Collection[str], last_use: dict[Value, int]) -> None:
        self._reserved, self._last_use = reserved, last_use
        self._holders: dict[str, Value] = {}
        self.names: dict[Value, str] = {}

    def bind(self, value: Value, name: str) -> str:
        self._holders[name], self.names[value] = value, name
        return name

    def choose(self, value: Value, op: Op | None, now: int, fallback: str) -> str:
        """Name the result of statement number `now`."""
        for name in self._candidates(value.name or fallback, op):
            holder = self._holders.get(name)
            if holder is None or self._last_use.get(holder, -1) <= now:
                return self.bind(value, name)
        raise AssertionError("the candidates never end")

    def _candidates(self, hint: str, op: Op | None) -> Iterator[str]:
        name = identifier(hint, self._reserved)
        yield name
        module = paths.leaf(op.origin.module) if op else ""
        if module[:1].isalpha() and module not in name and len(module + name) <= _LONGEST_NAME:
            gradient = "d_" if name.startswith("d_") else ""
            yield identifier(f"{gradient}{module}_{name.removeprefix(gradient)}", self._reserved)
        yield from (f"{name.rstrip('_')}_{number}" for number in count(2))
