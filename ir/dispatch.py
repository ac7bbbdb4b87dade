"""The operators of expert parallelism. `runtime/dispatch.py` says what they compute.

Between `send_rows` and `return_rows` a value is routed: its number of rows is known only at run
time. Its type has those of even routing, which is what time and traffic are predicted for.
`send_rows` says in `load` how many times as many the memory plan allows.
"""

from collections.abc import Callable, Iterable

import torch

from shardwright.ir.graph import Graph, Op, Value
from shardwright.ir.types import Shard, TensorType

AXIS = "ep"
ALL_TO_ALLS = frozenset({"send_rows", "return_rows"})
COMMUNICATING = ALL_TO_ALLS | {"exchange_counts"}
INVERSES = {
    "send_rows": "return_rows",
    "return_rows": "send_rows",
    "group_by_expert": "group_by_sender",
    "group_by_sender": "group_by_expert",
}
"""Each only moves rows, so its backward is its inverse."""

_END_ROUTING = frozenset({"return_rows", "grouped_outer", "grouped_sum"})


def _routes(counts: Value, device: object, ranks: int, *, axis: str) -> tuple[TensorType, ...]:
    if counts.shape[0] % ranks:
        raise ValueError(f"{counts.shape[0]} experts do not divide among {ranks} ranks")
    return (TensorType((2, ranks, counts.shape[0] // ranks), torch.int64),)


def _moved(rows: Value, routes: Value, **_: object) -> tuple[TensorType, ...]:
    if (rows.ndim, routes.ndim) != (2, 3):
        raise ValueError(f"rows of {rows.shape} cannot follow routes of {routes.shape}")
    return (TensorType(rows.shape, rows.dtype),)


SIGNATURES: dict[str, Callable[..., tuple[TensorType, ...]]] = dict.fromkeys(INVERSES, _moved)
SIGNATURES["exchange_counts"] = _routes


def is_dealt_out(type: TensorType) -> bool:
    """Whether it stacks experts of which each rank has only some."""
    return isinstance(type.placement(AXIS), Shard)


def routed(ops: Iterable[Op]) -> dict[Value, float]:
    """The routed values, each with its load."""
    loads: dict[Value, float] = {}
    for op in ops:
        operands = op.operands[:1] if op.kind == "wait" else op.operands
        if op.kind == "send_rows":
            loads[op.result] = op.kwargs["load"]
        elif loads and op.kind not in _END_ROUTING:
            given = next((loads[x] for x in operands if x in loads), None)
            loads |= dict.fromkeys(op.results, given) if given else {}
    return loads


def planned_load(graph: Graph) -> float | None:
    """The highest in any block. None where no rows travel."""
    ops = (op for block in graph.blocks.values() for op in block.forward.ops)
    return max((op.kwargs["load"] for op in ops if op.kind == "send_rows"), default=None)
