"""The exchanges of a block: counts after the sort, and rows before and after the products."""

from dataclasses import replace
from typing import Any

from shardwright.ir.builder import Builder, rewrite
from shardwright.ir.dispatch import AXIS
from shardwright.ir.graph import DEVICE, Op, Region, Value
from shardwright.passes.expert_parallel.stacks import deal_out, stacks_in


def with_exchanges(forward: Region, ranks: int, load: float | None) -> Region:
    stacks = stacks_in(forward)
    return rewrite(forward, _Exchanges(set(stacks), ranks, load)) if stacks else forward


def worst_load(ranks: int, own: int, choices: int) -> float:
    """When every token of the group chooses as many of one rank's `own` experts as it can."""
    return ranks * min(choices, own) / choices


class _Exchanges:
    """A rule for `rewrite`. A sort's places lead to its routes."""

    def __init__(self, stacks: set[Value], ranks: int, load: float | None) -> None:
        self._stacks, self._ranks, self._load = stacks, ranks, load
        self._routes: dict[Value, Value] = {}

    def __call__(self, b: Builder, op: Op) -> Value | tuple[Value, ...] | None:
        if not self._stacks.isdisjoint(op.results):
            own = Value(deal_out(op.result.type, self._ranks))
            return b.append(replace(op, results=(own,)))
        if op.kind == "sort_by_expert":
            return self._sort(b, *op.args)
        if op.kind == "spread_rows":
            return self._send(b, b.append(op)[0], op.args[1])
        if op.kind == "combine_rows":
            rows, places, *_ = op.args
            return b.append(op.on([self._return(b, rows, places), *op.operands[1:]]))
        return None

    def _sort(self, b: Builder, chosen: Value, experts: int) -> tuple[Value, Value]:
        """No token chooses the experts that pad the stack."""
        places, wanted = b.emit("sort_by_expert", chosen, experts + -experts % self._ranks)
        routes = b("exchange_counts", wanted, DEVICE, self._ranks, axis=AXIS)
        wanted.name, routes.name, self._routes[places] = "wanted", "routes", routes
        return places, b("sum", b("select", routes, 0, 1), (0,), False)

    def _send(self, b: Builder, rows: Value, places: Value) -> Value:
        routes = self._routes[places]
        rows = _named(b("send_rows", rows, routes, **self._options(places)), rows)
        return _named(b("group_by_expert", rows, routes), rows) if routes.shape[2] > 1 else rows

    def _return(self, b: Builder, rows: Value, places: Value) -> Value:
        routes = self._routes[places]
        rows = _named(b("group_by_sender", rows, routes), rows) if routes.shape[2] > 1 else rows
        return _named(b("return_rows", rows, routes, **self._options(places)), rows)

    def _options(self, places: Value) -> dict[str, Any]:
        worst = worst_load(self._ranks, self._routes[places].shape[2], places.shape[1])
        return {"axis": AXIS, "load": min(self._load or worst, worst)}


def _named(moved: Value, rows: Value) -> Value:
    moved.name = rows.name
    return moved
