"""Selective recompute: which operators to repeat, so that a block saves the fewest bytes.

Every path from an operator that cannot be repeated to the backward must pass through a saved
value, so the best choice is a minimum cut of the forward's graph.
"""

from collections.abc import Collection

from shardwright.ir import aten, operators
from shardwright.ir.footprint import attention
from shardwright.ir.footprint.allocations import Allocations
from shardwright.ir.graph import Block, Op, Value
from shardwright.ir.strategy import DeviceKind
from shardwright.passes import dataflow
from shardwright.passes.costs import matmul_flops

_CHEAP = frozenset(
    {"native_layer_norm", "rms_normalize", "rotary", "native_dropout", "softmax", "log_softmax"}
    | {"_safe_softmax", "sum", "mean", "var", "amax", "cat", "stack", "repeat", "repeat_interleave"}
    | {"take_shard", "scaled_rms_norm", "rotary_heads", "gated"}
)
"""Besides pointwise operators and views: those that read each element once or twice."""

_BYTES_WRITTEN_PER_BYTE_SAVED = 32
"""Repeating an operator has a price, so that none is repeated to save a trifle."""


def worth_repeating(
    block: Block, candidates: Collection[Op], repeated: Collection[Op], device: DeviceKind
) -> set[Op]:
    """The forward operators to repeat, among `candidates`, given that others are `repeated`."""
    forward = block.forward
    allocations = Allocations([forward], device)
    static = dataflow.static_values(forward)
    free = {op for op in forward.ops if op in repeated or _is_view(op, allocations)}
    cheap = {op for op in candidates if _is_cheap(op) or _is_large(op, static, device)} - free

    chosen = _minimum_cut(block, free, cheap, allocations) & cheap
    # To keep a view would keep the value that it is a view of.
    gone: set[Value] = set()
    for op in forward.ops:
        if op in chosen or op in repeated or (op in free and not gone.isdisjoint(op.operands)):
            chosen.add(op)
            gone.update(op.results)
    return chosen.difference(repeated)


def _is_view(op: Op, allocations: Allocations) -> bool:
    shared = {None, *map(allocations.storage, op.operands)}
    return operators.may_alias(op) and shared.issuperset(map(allocations.storage, op.results))


def _is_cheap(op: Op) -> bool:
    is_pointwise = operators.is_aten(op.kind) and aten.is_pointwise(op.kind)
    return is_pointwise or operators.may_alias(op) or op.kind in _CHEAP


def _is_large(op: Op, static: Collection[Value], device: DeviceKind) -> bool:
    """Whether it makes an attention matrix: a product of activations that is larger than they."""
    if op.kind == "attention":
        return attention.kernel(op, device) == "plain"
    return matmul_flops(op) > 0 and all(
        x not in static and x.type.numel < op.results[0].type.numel for x in op.operands
    )


def _minimum_cut(block: Block, free: set[Op], cheap: set[Op], allocations: Allocations) -> set[Op]:
    """The operators on the backward's side of the cut. An edge with no capacity cannot be cut."""
    import networkx  # slow to import, and most compilations do without it

    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    for value in block.forward.inputs:
        network.add_edge("forward", value, capacity=value.type.nbytes)
    for op in block.forward.ops:
        network.add_edges_from(
            (operand, op) for operand in op.operands if op in free or op in cheap
        )
        if op in free:
            network.add_edges_from((op, result) for result in op.results)
            continue
        for result in op.results:
            network.add_edge(op, result, capacity=allocations.nbytes([result]))
        price = allocations.nbytes(op.results) // _BYTES_WRITTEN_PER_BYTE_SAVED + 1
        network.add_edge("forward", op, **({"capacity": price} if op in cheap else {}))
    network.add_edges_from((value, "backward") for value in block.saved("forward"))
    _, (_, backward_side) = networkx.minimum_cut(network, "forward", "backward")
    return {node for node in backward_side if isinstance(node, Op)}
