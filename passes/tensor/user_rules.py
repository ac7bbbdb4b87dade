"""The sharding rules that users give for their own operators."""

import math
from collections.abc import Mapping

from shardwright.ir import operators
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Region
from shardwright.passes.errors import source_of
from shardwright.passes.tensor.factors import Rule, factors_of, rule
from shardwright.passes.tensor.rules import rule_for


def find_rule(op: Op, specs: Mapping[str, str]) -> Rule | None:
    """`specs` has an einsum-like spec for some kinds of operator."""
    if op.kind not in specs:
        return rule_for(op)
    spec = specs[op.kind]
    counts = [side.count(",") + 1 for side in spec.split("->")]
    try:
        found = rule(op, spec) if counts == [len(op.operands), len(op.results)] else None
    except ValueError:
        found = None
    if found is None or not _sizes_agree(op, found):
        shapes = (", ".join(str(list(v.shape)) for v in side) for side in (op.operands, op.results))
        raise _misfit(op, spec, f"here it is {' -> '.join(shapes)}")
    return found


def _sizes_agree(op: Op, found: Rule) -> bool:
    layouts = zip((*op.operands, *op.results), (*found.operands, *found.results), strict=True)
    return all(
        not dim or size == math.prod(found.sizes[factor] for factor in factors_of((dim,)))
        for value, layout in layouts
        for size, dim in zip(value.shape, layout, strict=True)
    )


def check_local_shapes(body: Region, specs: Mapping[str, str]) -> None:
    """A rule must hold of the operator's own shape function on one rank's tensors too."""
    for op in body.ops:
        if op.kind in specs:
            expected = [list(value.shape) for value in op.results]
            try:
                found = [list(t.shape) for t in operators.infer(op.kind, op.args, op.kwargs)]
            except Exception as error:  # the user's code
                raise _misfit(op, specs[op.kind], f"on split tensors it fails: {error}") from error
            if found != expected:
                note = f"on split tensors it gives {found}, not {expected}"
                raise _misfit(op, specs[op.kind], note)


def _misfit(op: Op, spec: str, note: str) -> UserError:
    return UserError(
        f"the sharding rule `{spec}` does not fit `{op.kind.replace('.', '::')}`",
        at=source_of(op),
        note=note,
        help="give one term for each tensor, and write `_` for a dimension that cannot be split",
    )
