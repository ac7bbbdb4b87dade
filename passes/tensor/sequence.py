"""Sequence parallelism: what no weight's split reaches is split along the sequence instead.

Norms, dropout and residual sums then run on a slice. Nothing else changes: between such a slice
and a split matrix, the conversion table gives an all-gather and a reduce-scatter.
"""

from collections.abc import Sequence

from shardwright.ir.graph import Op, Value
from shardwright.ir.types import Placement, Shard, Tiling
from shardwright.passes.tensor.factors import Split
from shardwright.passes.tensor.propagate import Propagator

_SEQUENCE_DIM = 1


def split_sequence(plan: Propagator, inputs: Sequence[Placement]) -> dict[Value, Shard]:
    """Add to `plan.chosen`, and return the block's inputs and outputs that are split."""
    body, ranks = plan.body, plan.ranks
    given = zip(body.inputs, inputs, strict=True)
    edges = {v: p for v, p in given if isinstance(p, Shard) and v not in plan.tables}
    fields = [op.result for op in body.ops if op.kind == "batch"]
    fields += [op.result for op in body.ops if _takes_own_positions(op, fields)]
    tokens = {field: _by_position(field, ranks) for field in fields if field.ndim == 2}

    def keeps_positions(op: Op, split: Split) -> bool:
        rule = plan.rules[op]
        return all(rule.shard(layout, split) for layout in rule.results)

    def is_free(op: Op, split: Split) -> bool:
        return keeps_positions(op, split) and plan.may_take(op, split)

    # First find which dimension of each output is the sequence, through all operators. Then
    # split only those that join an edge: elsewhere it would cost a gather to get there and back.
    located = plan.spread_from({**tokens, **edges}, keeps_positions).shards
    made = (v for v in body.outputs if v not in body.inputs and v not in plan.tables)
    edges |= {v: located[v] for v in made if v in located}
    if not (tokens or body.inputs):  # A picture, say, has positions only once it is embedded.
        edges = {v: _by_position(v, ranks) for v in body.outputs if v.ndim == 3}
    plan.chosen.update(plan.spread_from(edges, is_free).splits)
    return edges


def _takes_own_positions(op: Op, fields: Sequence[Value]) -> bool:
    """As under context parallelism, where the sequence is split a second time."""
    return op.kind == "index" and op.args[0] in fields and op.args[1][0] is None


def _by_position(tokens: Value, ranks: int) -> Shard:
    length = tokens.shape[_SEQUENCE_DIM]
    even = length % ranks == 0
    return Shard(_SEQUENCE_DIM, Tiling(ranks, (length // ranks,)) if even else Tiling(length, (1,)))
