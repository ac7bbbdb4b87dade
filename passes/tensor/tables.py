"""Tables that follow from weights alone and pass from call to call, such as T5's position bias.

They stay as they were split, so each rank hands on the part for its own heads.
"""

from collections.abc import Sequence

from shardwright.ir.graph import Region, Value
from shardwright.ir.types import REPLICATE, Placement
from shardwright.passes.dataflow import static_values
from shardwright.passes.tensor.propagate import Propagator


def find_tables(
    body: Region, inputs: Sequence[Placement], are_tables: Sequence[bool]
) -> dict[Value, Placement | None]:
    """Those that come in, with their placements, and those that the block makes, with None."""
    given = zip(body.inputs, inputs, are_tables, strict=True)
    tables: dict[Value, Placement | None] = {v: p for v, p, is_table in given if is_table}
    return tables | dict.fromkeys(static_values(body).intersection(body.outputs))


def place_tables(plan: Propagator) -> dict[Value, Placement]:
    return {table: given or _as_made(plan, table) for table, given in plan.tables.items()}


def _as_made(plan: Propagator, table: Value) -> Placement:
    if (op := plan.producers[table]) not in plan.chosen:
        return REPLICATE
    rule = plan.rules[op]
    return rule.shard(rule.results[op.results.index(table)], plan.chosen[op]) or REPLICATE
