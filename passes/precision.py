"""Precision: what a 16-bit program computes in fp32, and where it returns to 16 bits.

The trace has the model's own casts. This pass adds those that `torch.autocast` would, and keeps the
norms' weights in fp32 as it does. Norms, softmax, attention and the loss need no cast, since their
kernels work in fp32 inside. The backward pass sums every weight's gradient in fp32.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch

from shardwright.ir import autocast, operators
from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.graph import Block, Graph, Op, Region, Value
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.canonicalize.spellings import cast
from shardwright.passes.variants import specialize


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
        gains = _find_gains(graph)
        parameters = {
            name: replace(p, type=replace(p.type, dtype=torch.float32)) if name in gains else p
            for name, p in graph.parameters.items()
        }
        keys = [
            frozenset(key for key, name in call.weights.items() if name in gains)
            for call in graph.calls
        ]
        graph = replace(graph, parameters=parameters, constants=self._region(graph.constants))
        return specialize(graph, keys, self._block)

    def _block(self, block: Block, gains: frozenset[str]) -> Block:
        return Block(block.name, {"forward": self._region(block.forward, gains)})

    def _region(self, region: Region, gains: Container[str] = ()) -> Region:
        ops = (replace(op, regions=tuple(map(self._region, op.regions))) for op in region.ops)
        region = prune(rewrite(replace(region, ops=tuple(ops)), _absorb_norm_casts))
        region = prune(_Widening(region, gains).run())
        return rewrite(region, _survive_hidden_rows) if self.dtype == torch.float16 else region


def _find_gains(graph: Graph) -> set[str]:
    """The vectors that no product reads, such as a norm's weights.

    Near 1, bf16 has steps of 1/128. A rounded gain would not move for many updates, and its error
    would be the same for every token.
    """
    users = {name: block.forward.users() for name, block in graph.blocks.items()}
    vectors: set[str] = set()
    multiplied: set[str] = set()
    for call in graph.calls:
        for op in graph.block_of(call).forward.ops:
            if op.kind == "weight" and op.result.dtype in autocast.HALF:
                is_vector = sum(size > 1 for size in op.result.shape) <= 1
                stays = is_vector and all(map(_carries_fp32, users[call.block][op.result]))
                (vectors if stays else multiplied).add(call.weights[op.args[0]])
    return vectors - multiplied - dataflow.buffer_names(graph)


class _Widening:
    """Runs the range-hungry operators in fp32, and what follows them as far as the next product.

    Where a gain meets an activation the result is rounded at once, so what is saved stays small.
    """

    def __init__(self, region: Region, gains: Container[str]) -> None:
        self.region, self.users, self.gains = region, region.users(), gains
        self.static = dataflow.static_values(region)
        self.b = Builder()
        self.made = {value: value for value in region.inputs}
        self.from_gains: set[Value] = set()
        self.casts: dict[tuple[Value, torch.dtype], Value] = {}

    def run(self) -> Region:
        for op in self.region.ops:
            self.b.origin = op.origin
            self.made.update(zip(op.results, _named_like(op, self._emit(op)), strict=True))
        outputs: dict[Value, Value] = {}
        for old in dict.fromkeys(self.region.outputs):
            new = self._as(old, old.dtype)
            # Constants are found by their names, so two of them cannot be one value.
            outputs[old] = self.b("to", new, new.dtype) if new in outputs.values() else new
            outputs[old].name = old.name
        return self.b.region(self.region.inputs, map(outputs.__getitem__, self.region.outputs))

    def _emit(self, op: Op) -> Sequence[Value]:
        if op.kind == "weight" and op.args[0] in self.gains:
            self.from_gains.add(op.result)
            type = replace(op.result.type, dtype=torch.float32)
            return [self.b.declare("weight", *op.args, type=type)]
        if op.kind == "to":
            return [self._as(op.args[0], op.result.dtype)]
        if op.kind == "native_layer_norm":
            x, *affine = op.operands
            return self._run(op, [self.made[x], *map(self._widened, affine)])
        if self._starts_fp32(op):
            return self._run(op, [self._widened(value) for value in op.operands])
        wide = {value for value in op.operands if self.made[value].dtype != value.dtype}
        if not (wide and _carries_fp32(op)):
            return self.b.clone(op, {value: self._as(value, value.dtype) for value in op.operands})

        promotes = operators.is_aten(op.kind) and autocast.promotes(op.kind)
        operands = [self.made[x] if promotes else self._widened(x) for x in op.operands]
        if not wide <= self.from_gains:
            return self._run(op, operands)
        if self.static.issuperset(op.results):
            self.from_gains.update(op.results)
            return self._run(op, operands)
        results = self._run(op, [self._unrounded(value) for value in operands])
        return [cast(self.b, new, old.dtype) for old, new in zip(op.results, results, strict=True)]

    def _unrounded(self, value: Value) -> Value:
        """A rounded value times a gain near 1 would round back to itself, and lose the gain."""
        norm = self.b.made_by(value, "rms_normalize")
        if norm is None or value.dtype not in autocast.HALF:
            return value
        origin, self.b.origin = self.b.origin, norm.origin
        results = self._run(norm, [cast(self.b, norm.args[0], torch.float32)])
        self.b.origin = origin
        return results[0]

    def _run(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        op = op.on(operands)
        results = map(Value, operators.infer(op.kind, op.args, op.kwargs))
        return _named_like(op, self.b.append(replace(op, results=tuple(results))))

    def _starts_fp32(self, op: Op) -> bool:
        """Not where the result would be rounded at once: the 16-bit kernel does just that."""
        readers = (user for result in op.results for user in self.users[result])
        is_hungry = op.kind in autocast.RANGE_HUNGRY or _rounds_integers(op)
        return is_hungry and any(map(_carries_fp32, readers))

    def _widened(self, original: Value) -> Value:
        return self._as(original, autocast.widened(original.dtype))

    def _as(self, original: Value, dtype: torch.dtype) -> Value:
        """One cast serves all readers, so that one copy is saved and one gradient is reduced."""
        value = self.made[original]
        if (value, dtype) not in self.casts:
            self.casts[value, dtype] = cast(self.b, value, dtype)
        return self.casts[value, dtype]


def _rounds_integers(op: Op) -> bool:
    """Positions that meet a learnt frequency or slope would take its dtype, and bf16 has no 257."""
    has_integers = any(value.dtype in (torch.int32, torch.int64) for value in op.operands)
    return has_integers and op.kind in ("mul", "div", "add", "sub", "outer")


def _carries_fp32(op: Op) -> bool:
    """Whether an operator takes an fp32 operand in place of a 16-bit one."""
    if operators.is_aten(op.kind):
        return op.kind not in autocast.PRODUCTS and "." not in op.kind
    return op.kind in ("to", "watch", "rms_normalize", "rotary", "cross_entropy")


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
    return _named_like(norm, b.emit("rms_normalize", upcast.args[0], eps))[0]


def _named_like(op: Op, results: Sequence[Value]) -> Sequence[Value]:
    for old, new in zip(op.results, results, strict=True):
        new.name = new.name or old.name
    return results
