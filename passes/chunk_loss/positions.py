"""Which operators touch logits, and where the positions lie in each of their tensors.

A chunk of positions is a split of the sequence like any other, so the sharding rules trace it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.ir import operators
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Op, Region, Value
from shardwright.ir.types import Shard, Tiling
from shardwright.passes import dataflow
from shardwright.passes.errors import source_of
from shardwright.passes.tensor.factors import Rule, from_terms
from shardwright.passes.tensor.rule_makers import MakeRule, along, spec
from shardwright.passes.tensor.rules import rule_for

_LOSSES = frozenset({"cross_entropy", "shard_cross_entropy"})
_PRODUCTS = frozenset({"linear", "matmul", "einsum", "conv1d", "lookup", "outer_sum"})
"""The logits begin at one of these, and their gradient ends at one."""


@dataclass(frozen=True)
class Positions:
    """Of one operator. An operand without positions is needed whole; such a result is a sum."""

    operands: tuple[Shard | None, ...]
    results: tuple[Shard | None, ...]


def loss_of(region: Region) -> Op | None:
    return next((op for op in region.ops if op.kind in _LOSSES), None)


def over_logits(region: Region) -> dict[Op, Positions]:
    """The operators that must run chunk by chunk, in their order."""
    loss = loss_of(region)
    if loss is None:
        return {}
    found = _up_to_the_head(region, loss)
    _add_readers(region, found, tokens=loss.args[1].type.numel)
    _add_detours(region, found)
    where = _results(found)
    for op, positions in found.items():
        for operand, shard in zip(op.operands, positions.operands, strict=True):
            if operand in where and (shard is None or shard != where[operand]):
                raise _refusal(region.producers()[operand], "mixes positions")
    return {op: found[op] for op in region.ops if op in found}


def _up_to_the_head(region: Region, loss: Op) -> dict[Op, Positions]:
    logits, targets = loss.operands
    producers, static = region.producers(), dataflow.static_values(region)
    found = {loss: _follow(loss, logits, Shard(1, Tiling(targets.shape[1], (1,))))}
    pending = [loss]
    while pending:
        op = pending.pop()
        for value, shard in zip(op.operands, found[op].operands, strict=True):
            if shard is None or value in static or value.type.numel <= targets.type.numel:
                continue
            if value not in producers:
                raise _refusal(op, "reads logits that an earlier block made")
            if producers[value] not in found:
                found[producers[value]] = _follow(producers[value], value, shard)
                pending += [] if producers[value].kind in _PRODUCTS else [producers[value]]
    return found


def _add_readers(region: Region, found: dict[Op, Positions], tokens: int) -> None:
    """Add whatever reads logits or their like, as far as the products that end their gradient."""
    wide: dict[Value, Shard] = {}
    for op in region.ops:
        is_head = op in found
        if not is_head and (value := next((x for x in op.operands if x in wide), None)):
            found[op] = _follow(op, value, wide[value])
        if op in found and (is_head or op.kind not in _PRODUCTS):
            results = list(zip(op.results, found[op].results, strict=True))
            # A loss's first result has only a number or two for each token.
            results = results[1:] if op.kind in _LOSSES else results
            wide.update((x, shard) for x, shard in results if shard and x.type.numel > tokens)


def _add_detours(region: Region, found: dict[Op, Positions]) -> None:
    """Add the operators on small values that lead from one found operator to another."""
    needed: set[Value] = set()
    for op in reversed(region.ops):
        if op in found or not needed.isdisjoint(op.results):
            needed.update(op.operands)
    for op in region.ops:
        if op in found or needed.isdisjoint(op.results):
            continue
        where = _results(found)
        if value := next((x for x in op.operands if x in where), None):
            if (shard := where[value]) is None:
                raise _refusal(region.producers()[value], "mixes positions")
            found[op] = _follow(op, value, shard)


def _results(found: Mapping[Op, Positions]) -> dict[Value, Shard | None]:
    return {
        result: shard
        for op, positions in found.items()
        for result, shard in zip(op.results, positions.results, strict=True)
    }


def _follow(op: Op, value: Value, shard: Shard) -> Positions:
    """The positions of all of an operator's tensors, from those of one."""
    if operators.is_random(op):
        raise _refusal(op, "draws random numbers for all positions at once")
    rule = _RULES.get(op.kind, rule_for)(op)
    if rule is None:
        raise _refusal(op, "is not known to treat each position alike")
    layouts = dict(zip((*op.operands, *op.results), (*rule.operands, *rule.results), strict=True))
    split = rule.split(layouts[value], shard)
    if split is None or any(len(rule.siblings(factor)) > 1 for factor in split):
        joins = "joins the logits of a head that is split by position"
        raise _refusal(op, joins if op.kind == "all_gather" else "mixes positions")
    operands = tuple(rule.shard(layout, split) for layout in rule.operands)
    if not any(operands):
        raise _refusal(op, "makes a tensor for all positions at once")
    return Positions(operands, tuple(rule.shard(layout, split) for layout in rule.results))


def _refusal(op: Op, reason: str) -> UserError:
    source = source_of(op)
    return UserError(
        "the loss cannot run in chunks of positions",
        key="memory.loss_chunk",
        note=f"`{op.kind}`{f' at {source}' if source else ''}, between head and loss, {reason}",
        help="set memory.loss_chunk=0, or leave it out",
    )


def _same_but_along(op: Op, dims: set[int]) -> Rule:
    words = ["_" if dim in dims else f"d{dim}" for dim in range(op.result.ndim)]
    return from_terms(op, [words], [words])


def _between_placements(op: Op) -> Rule:
    placements = (p for value in (*op.operands, *op.results) for _, p in value.type.placements)
    return _same_but_along(op, {p.dim for p in placements if isinstance(p, Shard)})


def _slice_backward(op: Op) -> Rule | None:
    _, _, dim, _, _, step = op.args
    return _same_but_along(op, {dim % op.result.ndim}) if step == 1 else None


_RULES: dict[str, MakeRule] = {
    **dict.fromkeys(operators.CONVERSIONS.values(), _between_placements),
    **dict.fromkeys(["retag", "mask_padding"], _between_placements),
    **dict.fromkeys(["outer_sum", "accumulate_outer"], spec("... a, ... b -> a b")),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], along(2)),
    "accumulate_rows": spec("... _, ... -> "),
    "add_squares": spec("... -> "),
    "slice_backward": _slice_backward,
    "rms_normalize_backward": spec("... _, ... _, ... _ -> ... _"),
    "cross_entropy": spec("b s _, b s -> , b s _"),
    "log_sums": spec("b s _, b s _ -> b s"),
    "cross_entropy_backward": spec(", b s _, b s, b s -> b s _"),
    "shard_cross_entropy": spec("b s _, b s -> _ _ b s, b s _"),
    "shard_cross_entropy_backward": spec("_ _ b s, b s _, b s -> b s _"),
    "merge_cross_entropy": spec("_ _ b s, b s -> "),
    "merge_cross_entropy_backward": spec(", _ _ b s, b s -> _ _ b s"),
}
"""For the operators that tensor parallelism never meets, or does not split by position."""
