"""The time of a block's phase: a launch, the arithmetic and the memory traffic of each operator."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from shardwright.ir import context, operators
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Op, Region
from shardwright.ir.transfers import IN_BLOCKS, Transfer
from shardwright.passes.costs import convolution_flops, keys_met, matmul_flops
from shardwright.passes.timing.hardware import Rates
from shardwright.passes.timing.network import Network

_TILE = 128
"""A GPU's multiprocessor computes a square of a product at a time."""
_ATTENTION = ("attention", "attention_backward", *context.RINGS)
_GRADIENT_TRAFFIC = 8
"""Adding to an fp32 gradient reads it and writes it."""


class Work(NamedTuple):
    compute: float = 0.0
    exposed: Mapping[str, float] = MappingProxyType({})
    """The communication that nothing hides, by its mesh axis."""

    @property
    def communication(self) -> float:
        return sum(self.exposed.values())

    def then(self, other: "Work") -> "Work":
        exposed = dict(self.exposed)
        for axis, seconds in other.exposed.items():
            exposed[axis] = exposed.get(axis, 0.0) + seconds
        return Work(self.compute + other.compute, exposed)

    def times(self, factor: float) -> "Work":
        return Work(factor * self.compute, {axis: factor * s for axis, s in self.exposed.items()})


class _Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    inner: int


def _linear(op: Op) -> _Product:
    *rows, columns = op.result.shape
    return _Product(1, math.prod(rows), columns, op.args[0].shape[-1])


def _matmul(op: Op) -> _Product:
    left, right = op.operands[-2:]
    if right.ndim == 1:
        return _Product(1, op.result.type.numel, 1, left.shape[-1])
    rows = math.prod(left.shape[:-1] if right.ndim == 2 else left.shape[-2:-1])
    batch = op.result.type.numel // max(1, rows * right.shape[-1])
    return _Product(batch, rows, right.shape[-1], left.shape[-1])


def _outer(op: Op) -> _Product:
    a, b = op.operands
    return _Product(1, a.shape[-1], b.shape[-1], math.prod(a.shape[:-1]))


def _grouped(op: Op) -> _Product:
    """As if each expert got an equal share of the rows."""
    (rows, inner), groups = op.operands[0].shape, op.operands[2].shape[0]
    if op.kind == "grouped_linear":
        return _Product(groups, math.ceil(rows / groups), op.result.shape[1], inner)
    return _Product(groups, inner, op.operands[1].shape[1], math.ceil(rows / groups))


_PRODUCTS: dict[str, Callable[[Op], _Product]] = {
    "linear": _linear,
    **dict.fromkeys(["matmul", "mm", "bmm", "addmm", "baddbmm"], _matmul),
    **dict.fromkeys(["outer_sum", "accumulate_outer"], _outer),
    **dict.fromkeys(["grouped_linear", "grouped_outer", "accumulate_grouped"], _grouped),
}


def _flops(op: Op, multiprocessors: int | None) -> float:
    """With the idle part of the last tiles and of the last wave, which slows small products."""
    if op.kind.endswith("attention_backward"):  # five products for the forward's two
        q, k = op.args[1:3]
        return float((5 if op.kwargs["causal"] else 10) * q.type.numel * keys_met(op, k))
    if op.kind == "convolution_backward" and op.args[2].ndim > 3:
        dy, _, weight, *_, (for_input, for_weight, _) = op.args
        return (for_input + for_weight) * convolution_flops(dy, weight)
    if op.kind not in _PRODUCTS:
        return matmul_flops(op)
    batch, rows, columns, inner = _PRODUCTS[op.kind](op)
    if multiprocessors is None:
        return 2 * batch * rows * columns * inner
    tiles = batch * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    return 2 * math.ceil(tiles / multiprocessors) * multiprocessors * _TILE**2 * inner


def _traffic(op: Op) -> int:
    """The bytes that an operator reads and writes."""
    read, written = (sum(x.type.nbytes for x in side) for side in (op.operands, op.results))
    if op.kind in ("lookup", "take_shard"):
        return 2 * written
    if op.kind in ("accumulate_outer", "accumulate_grouped"):
        product = _PRODUCTS[op.kind](op)
        return read + _GRADIENT_TRAFFIC * product.batch * product.rows * product.columns
    if op.kind in operators.ACCUMULATES:
        return read + _GRADIENT_TRAFFIC * op.operands[0].type.numel
    if op.kind in operators.CHUNK_TOTALS:
        return 2 * read
    return read + written


def _is_view(op: Op) -> bool:
    return operators.may_alias(op) and not (op.kind == "to" and op.args[0].dtype != op.result.dtype)


def _kernel_seconds(op: Op, rates: Rates) -> float:
    hardware, traffic = rates.hardware, _traffic(op)
    launches = _grouped(op).batch if _PRODUCTS.get(op.kind) is _grouped else 1
    fixed = launches * rates.latency("operator") + sum(
        rates.allocating(x.type.nbytes) for x in op.results
    )
    if not (flops := _flops(op, hardware.multiprocessors)):
        return fixed + rates.moving(traffic, "memory")
    arithmetic = rates.computing(flops, op.operands[0].dtype)
    if op.kind in _ATTENTION:
        return fixed + arithmetic / hardware.attention_share
    speedup = hardware.onednn_linear_speedup if op.kwargs.get("onednn") else 1.0
    if hardware.packing_gb_s:
        return fixed + (arithmetic + rates.moving(traffic, "packing")) / speedup
    return fixed + max(arithmetic / speedup, rates.moving(traffic, "memory"))


def _operator_work(op: Op, network: Network) -> Work:
    if op.regions:
        return region_work(op.regions[0], network)
    if op.kind in context.COMMUNICATING:
        return _across_positions(op, network)
    if op.kind in IN_BLOCKS:
        return waiting_for(IN_BLOCKS[op.kind](op, network.mesh), network)
    is_free = op.kind == "wait" or _is_view(op)
    return Work() if is_free else Work(_kernel_seconds(op, network.rates))


def _across_positions(op: Op, network: Network) -> Work:
    """A kernel or a copy, and its transfers. A ring passes a parcel on under each of its turns."""
    compute, transfers = _kernel_seconds(op, network.rates), IN_BLOCKS[op.kind](op, network.mesh)
    covered = {"ring_attention": transfers, "ring_attention_backward": transfers[:-1]}
    turn = compute / op.kwargs["ranks"]
    hidden = sum(min(turn, network.hideable(each)) for each in covered.get(op.kind, ()))
    return Work(compute, {op.kwargs["axis"]: sum(map(network.seconds, transfers)) - hidden})


def waiting_for(transfers: Iterable[Transfer], network: Network) -> Work:
    """Collectives that are awaited at once. Putting a message together counts for the pipeline."""
    work = Work()
    for each in transfers:
        axis = "pp" if each.purpose == "message" else each.ranks.axis
        work = work.then(Work(0.0, {axis: network.seconds(each)}))
    return work


def region_work(region: Region, network: Network) -> Work:
    """What is computed between a collective's start and its wait is taken off the wait."""
    loop = loop_in(region)
    turns = dict.fromkeys(loop.ops, loop.length / loop.size) if loop else {}
    total, started = Work(), {}
    for op in region.ops:
        if operators.is_started(op):
            started[op.result] = op, total.compute
        elif op.kind == "wait":
            start, computed = started.pop(op.args[0])
            transfers = IN_BLOCKS[start.kind](start, network.mesh)
            hidden = min(total.compute - computed, sum(map(network.hideable, transfers)))
            ((axis, seconds),) = waiting_for(transfers, network).exposed.items()
            total = total.then(Work(0.0, {axis: seconds - hidden}))
        else:
            total = total.then(_operator_work(op, network).times(turns.get(op, 1)))
    return total
