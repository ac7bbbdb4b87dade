"""Why a block has each of its collectives, read from the types and the operators around it."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardwright.ir import dispatch
from shardwright.ir.graph import Block, Op, Origin, Phase, Region, Value
from shardwright.ir.operators import COLLECTIVES, LEAVES, is_started
from shardwright.ir.types import COPY, PARTIAL


@dataclass(frozen=True)
class Reason:
    phase: Phase
    op: Op
    origin: Origin
    """Of the operator that makes the collective necessary."""
    text: str


def gradients_in(block: Block) -> set[Value]:
    """What follows from the backward's inputs. The rest of a later phase repeats the forward."""
    found = set(block.phases.get("backward", Region()).inputs)
    for op in block.ops():
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def explain(block: Block) -> Iterator[Reason]:
    gradients = gradients_in(block)
    whole = Region(ops=tuple(block.ops()))
    producers, users = whole.producers(), whole.users()
    for phase, region in block.phases.items():
        for op in (op for op in region.ops if op.kind in _ACROSS_POSITIONS):
            yield Reason(phase, op, op.origin, _ACROSS_POSITIONS[op.kind])
        for op in (op for op in region.ops if op.kind in dispatch.COMMUNICATING):
            is_gradient = op.result in gradients
            text = _OF_DISPATCH[op.kind][is_gradient]
            is_repeated = phase != "forward" and not is_gradient
            yield Reason(phase, op, op.origin, "recomputed: " * is_repeated + text)
        for op in (op for op in region.ops if op.kind in COLLECTIVES - dispatch.ALL_TO_ALLS):
            if op.result in gradients:
                yield Reason(phase, op, op.origin, _OF_GRADIENT[op.kind])
                continue
            if op.kind == "all_gather":
                done = users[op.result][0] if is_started(op) else op
                origin, text = op.origin, _why_gathered(op, users[done.result])
            else:
                maker = _maker_of_partial(op, producers)
                origin, text = maker.origin, _why_summed(op, maker)
            yield Reason(phase, op, origin, text if phase == "forward" else f"recomputed: {text}")


_ACROSS_POSITIONS = {
    "to_heads": "attention needs all positions, so a rank trades its positions for some heads",
    "to_positions": "after attention, a rank trades its heads for its positions again",
    "gather_positions": "a rank's queries need the keys and values of all positions",
    "scatter_positions": "each rank has a partial gradient of all keys and values",
    "sum_parts": "the balance loss counts the choices of a whole sample",
    "ring_attention": "keys and values go round the ranks, and meet the queries of each",
    "ring_attention_backward": "keys and values go round again, and their gradients follow them",
}
_OF_DISPATCH = {
    "exchange_counts": ("each rank learns how many rows the others have for its experts",),
    "send_rows": (
        "tokens go to the ranks of their experts, if routed evenly",
        "the results' gradients go to the experts that made them",
    ),
    "return_rows": (
        "the experts' results return to their tokens, if routed evenly",
        "the tokens' gradients return from the experts",
    ),
}
"""For an activation, and for a gradient."""
_OF_GRADIENT = {
    "all_reduce": "every rank used the whole input, so each has a partial gradient of it",
    "reduce_scatter": "the input was gathered, so each rank has a partial gradient of it",
    "all_gather": "the forward scattered a value, and its whole gradient is needed",
}


def _why_gathered(op: Op, users: list[Op]) -> str:
    if op.result.type.placement(op.args[1]) is COPY:
        return "an operator with split weights needs its whole input"
    if not users:
        return "the block hands on a whole value"
    if any(user.kind.startswith("merge_cross_entropy") for user in users):
        return "the loss needs each token's statistics from all parts of the vocabulary"
    return f"`{users[0].kind}` cannot take its input as it is split"


def _why_summed(op: Op, maker: Op) -> str:
    text = f"`{maker.kind}` sums over a split dimension, which leaves a partial sum"
    if maker.kind == "lookup":
        text = "each rank looks up only its part of the vocabulary"
    return text if op.kind == "all_reduce" else f"{text}; a rank keeps one slice of the total"


def _maker_of_partial(op: Op, producers: dict[Value, Op]) -> Op:
    axis = op.args[1]
    while True:
        terms = (v for v in op.operands if v.type.placement(axis) is PARTIAL and v in producers)
        earlier = next((producers[v] for v in terms if producers[v].kind not in LEAVES), None)
        if earlier is None:
            return op
        op = earlier
