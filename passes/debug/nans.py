"""A check after every operator that can make a value which is not finite."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any

from shardwright.ir import operators
from shardwright.ir.builder import Builder
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Block, Graph, Op, Phase, Region, Value
from shardwright.ir.strategy import Mesh
from shardwright.ir.types import LOCAL
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.debug.padding import unpadded
from shardwright.passes.variants import specialize

_MASK_FILL = 3e4
"""From this size a number is taken for a mask's: added to another, it may overflow fp16."""

_END_MASKS = frozenset(
    {"softmax", "_safe_softmax", "exp", "sigmoid", "tanh", "cos", "sin", "rotary", "lookup"}
    | {"linear", "matmul", "einsum", "attention", "native_layer_norm", "rms_normalize"}
    | {"scaled_rms_norm", "rotary_heads", "ring_attention"}
)
"""Their results must be finite, whatever they are given. So must a loss and any `_backward`."""


@dataclass(frozen=True)
class Masks:
    """What may be infinite on purpose when a call begins."""

    inputs: tuple[bool, ...]
    leaves: frozenset[tuple[str, str]]
    """By kind and name."""


@dataclass(frozen=True)
class DetectNan(Pass[Graph, Graph]):
    """What follows from a mask is checked for NaN alone, until a softmax or the like ends it."""

    name = "detect-nan"
    requires = frozenset({"backward"})
    precedes = frozenset({"schedule"})

    def apply(self, graph: Graph) -> Graph:
        tables = {
            name for name in dataflow.buffer_names(graph) if graph.parameters[name].type.shape
        }
        buffers = Masks((), frozenset(("weight", name) for name in tables))
        masked = _masked(Block("constants", {"forward": graph.constants}), buffers)
        constants = {("constant", v.name) for v in graph.constants.outputs if v in masked}

        keys: list[Masks] = []
        inputs: tuple[bool, ...] = ()
        for call in graph.calls:
            own = {("weight", key) for key, name in call.weights.items() if name in tables}
            keys.append(Masks(inputs, frozenset(constants | own)))
            block = graph.block_of(call)
            inputs = tuple(map(_masked(block, keys[-1]).__contains__, block.forward.outputs))
        return specialize(graph, keys, lambda block, masks: _checked(block, masks, graph.mesh))


def _masked(block: Block, masks: Masks) -> set[Value]:
    """The values that may hold a mask's infinities."""
    found = set(compress(block.forward.inputs, masks.inputs))
    ops = Region(ops=tuple(block.ops()))
    untrained = dataflow.derived_from(ops, lambda op: op.kind != "weight")
    for op in ops.ops:
        if op.kind in operators.LEAVES:
            is_masked = (op.kind, op.args[0]) in masks.leaves
        elif op.kind in _END_MASKS or "_backward" in op.kind:
            is_masked = False
        else:
            is_masked = (
                not found.isdisjoint(op.operands)
                or _has_fill((op.args, tuple(op.kwargs.values())))
                or (op.kind == "log" and untrained.issuperset(op.operands))
            )
        if is_masked:
            # The first result of these is the loss; the second, its log-probabilities.
            is_loss = op.kind in ("cross_entropy", "merge_cross_entropy")
            found.update(v for v in op.results[is_loss:] if v.dtype.is_floating_point)
    return found


def _has_fill(arg: Any) -> bool:
    if isinstance(arg, tuple):
        return any(map(_has_fill, arg))
    if isinstance(arg, float):
        return abs(arg) >= _MASK_FILL
    return isinstance(arg, int) and arg <= -_MASK_FILL


def _checked(block: Block, masks: Masks, mesh: Mesh) -> Block:
    masked, sites = _masked(block, masks), count()
    phases: dict[Phase, Region] = {}
    for phase, region in block.phases.items():
        b, looped = Builder(), loop.ops if (loop := loop_in(region)) else ()
        accumulated: list[Op] = []
        for op in region.ops:
            b.append(op)
            b.origin = op.origin
            for value in _new_values(op):
                options = {"masked": True} if value in masked else {}
                b.emit("check_value", unpadded(b, value, mesh), next(sites), op.kind, **options)
            accumulated += [op] if op.kind in operators.ACCUMULATES else []
            if op not in looped[:-1]:  # A loop holds only operators on its chunks.
                for each in accumulated:
                    b.origin = each.origin
                    b.emit("check_gradient", each.args[0], next(sites), each.kind)
                accumulated.clear()
        phases[phase] = b.region(region.inputs, region.outputs)
    return replace(block, phases=phases)


def _new_values(op: Op) -> Iterator[Value]:
    """The results that hold numbers which no operand held.

    A `LOCAL` one has padding that no type describes. What it leads to comes from the same line.
    """
    only_moves = operators.may_alias(op) and op.kind != "to"
    if only_moves or op.kind in {"all_gather", "take_shard", "loss_scale", *operators.CHUNK_TOTALS}:
        return
    # The further results of the IR's own operators are statistics, in a kernel's own form.
    for value in op.results if operators.is_aten(op.kind) else op.results[:1]:
        is_local = any(placement is LOCAL for _, placement in value.type.placements)
        if value.dtype.is_floating_point and value.type.numel and not is_local:
            yield value
