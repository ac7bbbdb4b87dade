"""Precision: what a 16-bit program computes in fp32, and where it returns to 16 bits.

The trace has the model's own casts. This pass adds those that `torch.autocast` would. Norms,
softmax, attention and the loss need none, since their kernels work in fp32 inside, and the backward
pass sums every weight's gradient in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from shardwright.ir import autocast, operators
from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.graph import Block, Graph, Op, Region, Value
from shardwright.passes.base import Pass
from shardwright.passes.variants import with_blocks


@dataclass(frozen=True)
class Precision(Pass[Graph, Graph]):
    """A block's inputs and outputs keep their dtypes, so fp32 never spreads along the chain."""

    name = "precision"
    requires = frozenset({"fold"})
    precedes = frozenset({"tensor", "backward"})
    dtype: torch.dtype = torch.float32

    def apply(self, graph: Graph) -> Graph:
        if self.dtype not in autocast.HALF:
            return graph
        blocks = {
            name: Block(name, {"forward": self._region(block.forward)})
            for name, block in graph.blocks.items()
        }
        graph = replace(graph, constants=self._region(graph.constants))
        return with_blocks(graph, [blocks[call.block] for call in graph.calls])

    def _region(self, region: Region) -> Region:
        ops = (replace(op, regions=tuple(map(self._region, op.regions))) for op in region.ops)
        region = _Widening(replace(region, ops=tuple(ops))).run()
        if self.dtype == torch.float16:
            region = rewrite(region, _survive_hidden_rows)
        return prune(rewrite(region, _absorb_norm_casts))


class _Widening:
    """Runs the range-hungry operators in fp32, and what follows them as far as the next product."""

    def __init__(self, region: Region) -> None:
        self.region, self.users = region, region.users()
        self.b = Builder()
        self.made = {value: value for value in region.inputs}
        self.casts: dict[tuple[Value, torch.dtype], Value] = {}

    def run(self) -> Region:
        for op in self.region.ops:
            self.b.origin = op.origin
            for old, new in zip(op.results, self._emit(op), strict=True):
                new.name = new.name or old.name
                self.made[old] = new
        outputs: dict[Value, Value] = {}
        for old in dict.fromkeys(self.region.outputs):
            new = self._as(old, old.dtype)
            # Constants are found by their names, so two of them cannot be one value.
            outputs[old] = self.b("to", new, new.dtype) if new in outputs.values() else new
            outputs[old].name = old.name
        return self.b.region(self.region.inputs, map(outputs.__getitem__, self.region.outputs))

    def _emit(self, op: Op) -> Sequence[Value]:
        if op.kind == "to":
            return [self._as(op.args[0], op.result.dtype)]
        follows = any(self.made[value].dtype != value.dtype for value in op.operands)
        if self._starts_fp32(op):
            operands = [self._as(value, autocast.widened(value.dtype)) for value in op.operands]
        elif follows and _carries_fp32(op):
            operands = [self._promoted(op, value) for value in op.operands]
        else:
            return self.b.clone(op, {value: self._as(value, value.dtype) for value in op.operands})
        op = op.on(operands)
        results = map(Value, operators.infer(op.kind, op.args, op.kwargs))
        return self.b.append(replace(op, results=tuple(results)))

    def _starts_fp32(self, op: Op) -> bool:
        """Not where the result would be rounded at once: the 16-bit kernel does just that."""
        readers = (user for result in op.results for user in self.users[result])
        is_hungry = op.kind in autocast.RANGE_HUNGRY or _rounds_integers(op)
        return is_hungry and any(map(_carries_fp32, readers))

    def _promoted(self, op: Op, value: Value) -> Value:
        promotes = operators.is_aten(op.kind) and autocast.promotes(op.kind)
        return self.made[value] if promotes else self._as(value, autocast.widened(value.dtype))

    def _as(self, original: Value, dtype: torch.dtype) -> Value:
        """One cast serves all readers, so that one copy is saved and one gradient is reduced."""
        value = self.made[original]
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self.casts:
            self.casts[value, dtype] = self.b("to", value, dtype)
        return self.casts[value, dtype]


def _rounds_integers(op: Op) -> bool:
    """Positions that meet a learnt frequency or slope would take its dtype, and bf16 has no 257."""
    has_integers = any(value.dtype in (torch.int32, torch.int64) for value in op.operands)
    return has_integers and op.kind in ("mul", "div", "add", "sub", "outer")


def _carries_fp32(op: Op) -> bool:
    """Whether an operator takes an fp32 operand in place of a 16-bit one."""
    if operators.is_aten(op.kind):
        return op.kind not in autocast.PRODUCTS and "." not in op.kind
    return op.kind in ("to", "rms_normalize", "rotary", "cross_entropy")


def _survive_hidden_rows(b: Builder, op: Op) -> Value | None:
    """In fp16 a score plus a mask's lowest number is -inf, and a row of those would give NaN."""
    return b("_safe_softmax", *op.args) if op.kind == "softmax" else None


def _absorb_norm_casts(b: Builder, op: Op) -> Value | None:
    """`rms_normalize(x.float()).to(x.dtype)` is what the kernel does, with no fp32 copy to save."""
    if op.kind != "to" or not (norm := b.made_by(op.args[0], "rms_normalize")):
        return None
    upcast, eps = b.made_by(norm.args[0], "to"), norm.args[1]
    if upcast is None or upcast.args[0].type != op.result.type:
        return None
    if upcast.result.dtype != autocast.widened(op.result.dtype):
        return None
    b.origin = norm.origin
    results = b.emit("rms_normalize", upcast.args[0], eps)
    for old, new in zip(norm.results, results, strict=True):
        new.name = old.name
    return results[0]
