"""Reverse-mode differentiation of one block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch

from shardwright.ir import operators
from shardwright.ir.autocast import HALF, widened
from shardwright.ir.builder import Builder, prune
from shardwright.ir.graph import Block, Op, Region, Value
from shardwright.ir.joined import Name
from shardwright.ir.types import gradient_placement
from shardwright.passes import dataflow
from shardwright.passes.backward.derived import derive
from shardwright.passes.backward.formulas import apply_formula, sum_to_shape, zeros_like
from shardwright.passes.canonicalize.spellings import cast
from shardwright.passes.context.blocks import is_rearranging
from shardwright.passes.costs import matmul_flops
from shardwright.passes.recompute import rematerialize
from shardwright.passes.streams import number_streams

_PASS_FP32_ON = frozenset(
    {"to", "reshape", "unsqueeze", "expand", "transpose", "permute", "add", "sub", "mul", "lookup"}
    | {"mask_padding", *operators.CONVERSIONS.values()}
)
"""Their formulas take an fp32 gradient for a 16-bit result."""


@dataclass(frozen=True)
class Needs:
    """Which of a block's inputs and weights need a gradient."""

    inputs: tuple[bool, ...]
    weights: frozenset[str]

    def of(self, forward: Region) -> list[Value]:
        return list(compress(forward.inputs, self.inputs))

    def values(self, forward: Region) -> set[Value]:
        """Those, and all that follow from them."""
        return dataflow.needing_gradient(forward, self.of(forward), self.weights)


def differentiate(block: Block, needs: Needs) -> Block:
    forward = block.forward
    tape = _Tape(forward, needs.values(forward))
    outputs = [output for output in forward.outputs if output in tape.needing]
    seeds = [Value(output.type.gradient, _gradient_name(output)) for output in outputs]
    for output, seed in zip(outputs, seeds, strict=True):
        tape.add(output, seed)
    for op in reversed(forward.ops):
        tape.step_back(op)
    gradients = [tape.gradients.get(x) or tape.zero_gradient(x) for x in needs.of(forward)]
    backward = prune(tape.b.region(seeds, gradients))
    forward, backward = number_streams([_inline_functions(forward), backward])

    # What follows from weights alone is as large as they are, a document mask is larger, and so are
    # a token's copies for its experts. All are cheap to make again.
    static = dataflow.token_free_values(forward)
    cheap = {op for op in forward.ops if static.issuperset(op.results) and not matmul_flops(op)}
    cheap |= _fp32_copies(forward) | {op for op in forward.ops if op.kind == "spread_rows"}
    cheap |= _gathered_keys(forward)
    return rematerialize(Block(block.name, {"forward": forward, "backward": backward}), cheap)


def _gathered_keys(forward: Region) -> set[Op]:
    """The gathers over cp, and what rearranges their results. A backward gathers again."""
    found: set[Op] = set()
    whole: set[Value] = set()
    for op in forward.ops:
        if op.kind == "gather_positions" or (is_rearranging(op) and op.args[0] in whole):
            found.add(op)
            whole.update(op.results)
    return found


def _fp32_copies(forward: Region) -> set[Op]:
    """Upcasts and their RMS norms. Their 16-bit source is saved instead, at half the size."""
    upcasts = {
        op.result: op
        for op in forward.ops
        if op.kind == "to" and op.args[0].dtype in HALF and op.result.dtype == torch.float32
    }
    norms = (op for op in forward.ops if op.kind == "rms_normalize" and op.args[0] in upcasts)
    return {*upcasts.values(), *norms}


def _gradient_name(value: Value) -> str:
    return f"d_{value.name}" if value.name else ""


class _Tape:
    def __init__(self, forward: Region, needing: set[Value]) -> None:
        self.b = Builder()
        self.needing = needing
        self.weights = {op.result: op.args[0] for op in forward.ops if op.kind == "weight"}
        self.weight_like = dataflow.static_values(forward) - set(forward.outputs)
        """Their gradients are sums over tokens on the way to a weight's, and stay in fp32."""
        self.gradients: dict[Value, Value] = {}
        self.placed: set[Value] = set()
        self.first_new = 0

    def step_back(self, op: Op) -> None:
        """Pass the gradients of an operator's results on to its operands."""
        incoming = [self.gradients.get(result) for result in op.results]
        if not any(incoming) or op.kind == "weight":
            return
        self.b.origin = op.origin
        if op.kind not in _PASS_FP32_ON:
            incoming = [
                g and self._rounded(g, r) for g, r in zip(incoming, op.results, strict=True)
            ]
        self.first_new = len(self.b.ops)
        wanted = [operand in self.needing for operand in op.operands]
        if op.kind in operators.CONVERSIONS.values():
            outgoing: Sequence[Value | None] = [self._convert_back(op, self.gradients[op.result])]
        elif (found := apply_formula(self.b, op, incoming)) is not None:
            outgoing = found
        else:
            outgoing = derive(self.b, op, incoming, wanted)
        fitted = [
            (operand, self._fit(gradient, operand))
            for operand, gradient, needed in zip(op.operands, outgoing, wanted, strict=False)
            if needed and gradient is not None
        ]
        for operand, gradient in fitted:
            self.add(operand, gradient)

    def add(self, value: Value, gradient: Value) -> None:
        gradient.name = gradient.name or _gradient_name(value)
        if value in self.weights:
            self._accumulate(self.weights[value], gradient)
            return
        if value in self.gradients:
            gradient = self.b("add", self.gradients[value], gradient)
            gradient.type = replace(value.type.gradient, dtype=gradient.dtype)
            gradient.name = _gradient_name(value)
        self.gradients[value] = gradient

    def zero_gradient(self, value: Value) -> Value:
        zeros = zeros_like(self.b, value)
        zeros.type, zeros.name = value.type.gradient, _gradient_name(value)
        return zeros

    def _convert_back(self, op: Op, gradient: Value) -> Value:
        value, axis = op.args
        target = gradient_placement(value.type.placement(axis))
        kind = operators.conversion(gradient.type.placement(axis), target)
        if kind is None:  # The backward of an all-reduce: both gradients are replicated.
            return gradient
        type = replace(value.type.gradient, dtype=gradient.dtype)
        return self.b.declare(kind, gradient, axis, type=type)

    def _rounded(self, gradient: Value, value: Value) -> Value:
        rounded = cast(self.b, gradient, value.dtype)
        rounded.type = replace(gradient.type, dtype=value.dtype)
        return rounded

    def _fit(self, gradient: Value, value: Value) -> Value:
        """Undo broadcasting and promotion, and give the gradient its placement."""
        type = value.type.gradient
        if gradient.dtype.is_complex and not type.dtype.is_complex:
            gradient = self.b("real", gradient)
        widest = widened(type.dtype) if value in self.weight_like else type.dtype
        summed_in = torch.promote_types(gradient.dtype, widest)
        gradient = sum_to_shape(self.b, gradient, type.shape, summed_in)
        if gradient.dtype == widest:
            type = replace(type, dtype=widest)
        gradient = cast(self.b, gradient, type.dtype)
        if gradient.type != type:
            recent = self.b.ops[self.first_new :]
            is_new = any(gradient in op.results for op in recent) and gradient not in self.placed
            if not is_new or any(gradient in op.operands for op in recent):
                gradient = self.b("retag", gradient)
            gradient.type = type
        self.placed.add(gradient)
        return gradient

    def _accumulate(self, name: Name, gradient: Value) -> None:
        """A matrix's gradient is summed straight into its buffer, with no temporary of its size."""
        if product := self.b.made_by(gradient, "outer_sum"):
            self.b.emit("accumulate_outer", name, *product.args)
        elif products := self.b.made_by(gradient, "grouped_outer"):
            self.b.emit("accumulate_grouped", name, *products.args)
        elif rows := self.b.made_by(gradient, "lookup_backward"):
            dy, ids, _, padding_idx = rows.args
            self.b.emit("accumulate_rows", name, dy, ids, padding_idx, **rows.kwargs)
        else:
            self.b.emit("accumulate", name, gradient)


def _inline_functions(forward: Region) -> Region:
    """Spell out the forward of each custom function, now that its backward has been used."""
    b = Builder()
    for op in forward.ops:
        if op.kind == "balanced":  # which was there for its gradient alone
            op = replace(op, kind="retag", args=op.args[:1], kwargs={})
        if op.kind != "function":
            b.append(op)
            continue
        b.origin = op.origin
        inner = b.inline(op.regions[0], op.operands)
        for value, result in zip(inner, op.results, strict=True):
            b.append(Op("retag", (value,), {}, (result,), b.origin))
    return b.region(forward.inputs, forward.outputs)
