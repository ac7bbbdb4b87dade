"""From a model's own mean loss to a sum, and to the operators that compute its weight.

A backward starts before the step's other micro-batches have run, and its scale is one over the sum
of all their weights. So the weight is cut out of the trace, and the host computes it beforehand.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwright.backends.runtime.data.weighing import WEIGHT
from shardwright.compiler.trace.builder import MAX_LITERAL
from shardwright.compiler.trace.lower import as_tuples
from shardwright.ir import operators
from shardwright.ir.autocast import widened
from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import DEVICE, Block, Graph, Op, Region, Value, map_values
from shardwright.ir.types import TensorType
from shardwright.passes import dataflow
from shardwright.passes.canonicalize.spellings import Replacement, cast, simplify
from shardwright.passes.errors import source_of

_MEAN, _SUM = 1, 2
"""ATen's numbers for a loss's reduction."""
OVER_CLASSES = frozenset({"cross_entropy_loss", "nll_loss", "nll_loss_nd"})
"""Each takes (scores, targets, class weights, reduction, ignored target)."""
_REDUCTION_AT = {
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"], 2),
    **dict.fromkeys([*OVER_CLASSES, "binary_cross_entropy"], 3),
    "binary_cross_entropy_with_logits": 4,
}
_FILLED_LIKE = {"zeros_like": (0,), "ones_like": (1,), "full_like": ()}
_SCALING = frozenset({"to", "reshape", "neg", "mul", "div"})
_GUARDING = frozenset({"to", "reshape", "clamp", "clamp_min", "clip", "add"})
"""With a number for their other operand, these keep a count from being 0."""


def weighed(traced: Graph, buffers: Mapping[str, Tensor]) -> tuple[Graph, Region, list[str]]:
    """`traced` returns the mean and maybe its weight. `buffers` has their values.

    Returns the graph of the sum, the weight's operators, and any warnings.
    """
    (block,) = traced.blocks.values()
    body = prune(rewrite(block.forward, _spell_out))
    known = dataflow.derived_from(body, lambda op: op.kind == "batch" or op.args[0] in buffers)
    mean, *given = body.outputs
    _refuse_a_sum(_behind(mean, body.producers(), frozenset({"to", "reshape"})))
    weight = given[0] if given else _divisor(mean, body.producers(), known)
    warnings = [] if weight else list(_doubts(body, known))
    if weight is None:
        b = Builder()
        samples = next((op.result.shape[0] for op in body.ops if op.kind == "batch"), 1)
        ahead = b.region((), [b("full", (), samples, dtype=torch.float32, device=DEVICE)])
    else:
        ahead = _on_the_host(prune(rewrite(replace(body, outputs=(weight,)), _by_shape)), buffers)
    ahead.outputs[0].name = ahead.outputs[0].name or "weight"
    may_be_empty = any(op.kind == "batch" for op in ahead.ops)
    counts = known - dataflow.static_values(body) if may_be_empty else set()
    summed = _summed(replace(body, outputs=(mean,)), counts)
    graph = replace(traced, blocks={block.name: Block(block.name, {"forward": summed})})
    return graph, ahead, warnings


def _doubts(body: Region, known: set[Value]) -> Iterator[str]:
    """Signs that a loss is no mean over samples, though it is weighed as one."""
    counts = {x for x in known - dataflow.static_values(body) if x.type.numel == 1}
    last = _behind(body.outputs[0], body.producers(), _SCALING - {"div"})
    divisions = [op for op in body.ops if op.kind == "div" and op.operands[-1] in counts]
    if divisions or last.kind == "sum" or _reduces_by_sum(last):
        op, does = (divisions[0], "divides by a count") if divisions else (last, "is a sum")
        yield (
            f"the loss {does} at {op.origin.file}:{op.origin.line}, but is weighed as a mean over "
            "samples, so training may depend on train.micro_batch; return `mean, weight`"
        )


def _reduces_by_sum(op: Op) -> bool:
    return op.kind in _REDUCTION_AT and op.args[_REDUCTION_AT[op.kind]] == _SUM


def _refuse_a_sum(op: Op) -> None:
    if _reduces_by_sum(op):
        raise UserError(
            "the model's loss is a sum, so training would depend on the size of a micro-batch",
            at=source_of(op),
            key="model",
            help="return the mean: leave `reduction` out, or divide by the weight",
        )


def _by_shape(b: Builder, op: Op) -> Value | None:
    """A weight may take its shape from an activation."""
    if op.kind not in _FILLED_LIKE:
        return None
    fill = _FILLED_LIKE[op.kind] or op.args[1:2]
    return b("full", op.result.shape, *fill, dtype=op.result.dtype, device=DEVICE)


def _spell_out(b: Builder, op: Op) -> Replacement:
    """Show what a mean over targets divides by."""
    if op.kind not in OVER_CLASSES or op.args[3] != _MEAN or op.args[1].dtype.is_floating_point:
        return simplify(b, op)
    scores, targets, classes, _, ignored, *rest = op.args
    scores, classes = (x and cast(b, x, widened(x.dtype)) for x in (scores, classes))
    total = b(op.kind, scores, targets, classes, _SUM, ignored, *rest)
    counted = b("ne", targets, ignored)
    if classes:
        counted = b("mul", b("index", classes, (b("mul", targets, counted),)), counted)
    count = b("sum", counted)
    total.name, count.name = "total", "count"
    return cast(b, b("div", total, count), op.result.dtype)


def _divisor(mean: Value, producers: Mapping[Value, Op], known: set[Value]) -> Value | None:
    """The count in a loss of the form `total / count`, where that follows from the batch."""
    division = _behind(mean, producers, _SCALING)
    if division.kind != "div" or division.operands[-1] not in known:
        return None
    count = _behind(division.operands[-1], producers, _GUARDING)
    return count.result if count.kind in ("sum", "count_nonzero") else None


def _behind(value: Value, producers: Mapping[Value, Op], kinds: frozenset[str]) -> Op:
    op = producers[value]
    while op.kind in kinds and len(op.operands) == 1:
        op = producers[op.operands[0]]
    return op


def _summed(body: Region, counts: set[Value]) -> Region:
    """A micro-batch of weight 0 adds nothing, where the model would divide 0 by 0."""
    b, mapping = Builder(), dict[Value, Value]()
    weight = b.declare("batch", WEIGHT, type=TensorType((), torch.float32), name="weight")
    for op in body.ops:
        b.origin = op.origin
        divisor = op.args[1] if op.kind == "div" else None
        if isinstance(divisor, Value) and divisor in counts and divisor.type.numel == 1:
            guarded = b("masked_fill", mapping[divisor], b("eq", weight, 0), 1)
            guarded.name = "divisor"
            mapping[op.result] = b.clone(op, {**mapping, divisor: guarded})[0]
        else:
            b.clone(op, mapping)
    mean = mapping[body.outputs[0]]
    if rounding := b.made_by(mean, "to"):
        mean = rounding.args[0]
    mean.name = "mean"
    loss = b("mul", cast(b, mean, torch.float32), weight)
    loss.name = "loss"
    return prune(b.region((), [loss]))


def _on_the_host(region: Region, buffers: Mapping[str, Tensor]) -> Region:
    """With its buffers written out, and in fp32: 16 bits cannot count far."""
    b, made = Builder(), dict[Value, Value]()

    def wide(arg: Any) -> Any:
        return widened(arg) if isinstance(arg, torch.dtype) else arg

    for op in region.ops:
        b.origin = op.origin
        _refuse_unknown(op, region, buffers)
        if op.kind == "batch":
            results = [cast(b, b.append(op)[0], widened(op.result.dtype))]
        elif op.kind == "weight":
            data = as_tuples(buffers[op.args[0]].tolist())
            results = [b("tensor", data, dtype=widened(op.result.dtype), device=DEVICE)]
        else:
            args, kwargs = map_values((op.args, dict(op.kwargs)), made.__getitem__)
            results = list(
                b.emit(op.kind, *map(wide, args), **{k: wide(v) for k, v in kwargs.items()})
            )
        for old, new in zip(op.results, results, strict=True):
            made[old], new.name = new, old.name
    return b.region((), [made[region.outputs[0]]])


def _refuse_unknown(op: Op, region: Region, buffers: Mapping[str, Tensor]) -> None:
    if op.kind == "weight" and op.args[0] not in buffers:
        cause = f"the parameter `{op.args[0]}`"
    elif op.kind == "weight" and op.result.type.numel > MAX_LITERAL:
        cause = f"the buffer `{op.args[0]}`, which has more than {MAX_LITERAL} elements"
    elif operators.is_random(op):
        cause = "random numbers"
    elif op.regions:
        cause = f"the autograd.Function `{op.args[0]}`"
    else:
        return
    raise UserError(
        f"the weight of the model's loss depends on {cause}",
        at=source_of(region.ops[-1]),
        key="model",
        note="the second thing that the model returns is taken for the weight\n"
        "the weights of all of a step's micro-batches are added up before any of them runs",
        help="compute it from the batch alone; draw a random mask in the dataset",
    )
