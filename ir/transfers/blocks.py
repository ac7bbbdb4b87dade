"""What the operators of a block send between ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from shardwright.ir import context, dispatch
from shardwright.ir.chunks import loop_in
from shardwright.ir.graph import Op, Region
from shardwright.ir.strategy import Mesh
from shardwright.ir.transfers.transfer import Ranks, Transfer

InBlock = Callable[[Op, Mesh], list[Transfer]]


def _collective(elements: Callable[[Op, int], int]) -> InBlock:
    """For `kind(value, axis)`, given its elements on a number of ranks."""

    def transfers(op: Op, mesh: Mesh) -> list[Transfer]:
        x, axis = op.args
        ranks = Ranks(axis, mesh.size(axis))
        count, dtype = elements(op, ranks.size), x.dtype
        if op.kind == "all_gather" and not dtype.is_floating_point:  # It travels as bytes.
            count, dtype = count * dtype.itemsize, torch.uint8
        return [Transfer(op.kind, ranks, count, dtype, "operator", op)]

    return transfers


def _across_positions(op: Op, mesh: Mesh) -> list[Transfer]:
    ranks = Ranks(op.kwargs["axis"], op.kwargs["ranks"])
    sent = context.messages(op)
    return [Transfer(kind, ranks, n, dtype, "operator", op) for kind, n, dtype in sent]


def _to_experts(op: Op, mesh: Mesh) -> list[Transfer]:
    """Counts, or the rows of even routing."""
    sent, ranks = op.args[0].type, Ranks(dispatch.AXIS, mesh.ep)
    return [Transfer("all_to_all", ranks, sent.numel, sent.dtype, "operator", op)]


IN_BLOCKS: dict[str, InBlock] = {
    "all_reduce": _collective(lambda op, ranks: op.result.type.numel),
    "all_gather": _collective(lambda op, ranks: op.args[0].type.numel * ranks),
    "reduce_scatter": _collective(lambda op, ranks: op.result.type.numel * ranks),
    **dict.fromkeys(context.COMMUNICATING, _across_positions),
    **dict.fromkeys(dispatch.COMMUNICATING, _to_experts),
}
"""The operators that communicate. Only a shard's type counts the padding."""


def in_region(region: Region, mesh: Mesh) -> Iterator[Transfer]:
    def of(ops: Iterable[Op]) -> list[Transfer]:
        return [each for op in ops if op.kind in IN_BLOCKS for each in IN_BLOCKS[op.kind](op, mesh)]

    loop = loop_in(region)
    for op in region.ops:
        if loop is None or op not in loop.ops:
            yield from of([op])
        elif op is loop.ops[0]:
            turn, (turns, rest) = of(loop.ops), divmod(loop.length, loop.size)
            yield from turn * turns
            for each in turn if rest else ():
                yield replace(each, elements=each.elements * rest // loop.size, is_scaled=True)
