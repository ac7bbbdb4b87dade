"""Rows meet only the experts that they were sent to, and return before anything else reads them."""

from shardwright.ir import dispatch
from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.graph import Block, Call, Graph, Op, Value

_AT_THE_EXPERTS = frozenset({"return_rows", "group_by_expert", "group_by_sender"})
_AT_THE_SENDER = frozenset({"send_rows", "combine_rows", "combine_rows_backward"})


def verify_dispatch(graph: Graph) -> None:
    for call in {call.block: call for call in graph.calls}.values() if graph.mesh.ep > 1 else ():
        _verify_block(graph, call, graph.block_of(call))


def _verify_block(graph: Graph, call: Call, block: Block) -> None:
    routed = dispatch.routed(block.ops())
    for phase, region in block.phases.items():
        for index, op in enumerate(region.ops):
            if problem := _problem(op, _takes_routed_rows(graph, call, op), routed):
                where = f"{block.name}.{phase}, operator {index} ({op.kind})"
                raise VerificationError(f"{where}: {problem}")
        if not routed.keys().isdisjoint(region.outputs):
            raise VerificationError(f"{block.name}.{phase}: it returns rows of other ranks")


def _takes_routed_rows(graph: Graph, call: Call, op: Op) -> bool | None:
    """None for an operator that works on any."""
    if op.kind == "grouped_linear":
        return dispatch.is_dealt_out(op.args[1].type)
    if op.kind == "accumulate_grouped":
        return dispatch.is_dealt_out(graph.parameters[call.weights[op.args[0]]].type)
    return op.kind in _AT_THE_EXPERTS if op.kind in _AT_THE_EXPERTS | _AT_THE_SENDER else None


def _problem(op: Op, wanted: bool | None, routed: dict[Value, float]) -> str | None:
    if wanted is None:
        return "depends on the number of routed rows" if _counts_rows(op, routed) else None
    rows = op.operands[: 2 if op.kind in ("accumulate_grouped", "combine_rows_backward") else 1]
    if all((value in routed) == wanted for value in rows):
        return None
    if wanted:
        return "reads rows that were not sent to their experts' rank"
    return "reads rows that have not returned to their sender"


def _counts_rows(op: Op, routed: dict[Value, float]) -> bool:
    """A size in the code, or a tensor of fixed rows, would fit even routing alone."""
    if routed.keys().isdisjoint(op.operands) or op.kind in ("wait", "grouped_outer"):
        return False
    fixed = (x for x in op.operands if x not in routed and x.dtype.is_floating_point)
    return op.kind in ("reshape", "expand") or any(x.ndim > 1 for x in fixed)
