"""Chunked loss: the head and the loss run on a few positions at a time, in both directions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwright.ir.builder import substitute
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Block, Graph, Op, Value, map_values
from shardwright.passes.base import Pass
from shardwright.passes.chunk_loss.loop import in_chunks
from shardwright.passes.chunk_loss.positions import loss_of, over_logits
from shardwright.passes.recompute import rematerialize
from shardwright.passes.variants import with_blocks


@dataclass(frozen=True)
class ChunkLoss(Pass[Graph, Graph]):
    """Whole logits never exist: the backward makes each chunk of them again."""

    name = "chunk-loss"
    requires = frozenset({"backward", "recompute"})
    precedes = frozenset({"split-backward", "schedule"})
    positions: int = 0
    """Of each sequence in the micro-batch. 0 is all of them."""

    def apply(self, graph: Graph) -> Graph:
        if not 0 < self.positions < _logits(graph).shape[1]:
            return graph
        *others, head = map(graph.block_of, graph.calls)
        return with_blocks(graph, [*others, _chunked(head, self.positions)])


def can_chunk(graph: Graph) -> bool:
    """Whether the model treats each position alike, from its head's product to the loss."""
    try:
        return ChunkLoss(positions=1).apply(graph) is not graph
    except UserError:
        return False


def logits_bytes(graph: Graph) -> int:
    """One rank's logits for a micro-batch, in fp32, before they are chunked."""
    return 4 * _logits(graph).type.numel


def _logits(graph: Graph) -> Value:
    loss = loss_of(graph.block_of(graph.calls[-1]).forward)
    if loss is None:
        raise UserError(
            "a loss that the model computes itself cannot run in chunks",
            key="memory.loss_chunk",
            help="leave the setting out",
        )
    return loss.operands[0]


def _chunked(block: Block, positions: int) -> Block:
    if "backward" in block.phases:
        # What the backward repeats already, such as a gather, must not be saved for the head now.
        repeated = {original for original, _ in _repeats(block)}
        block = _repeating_once(rematerialize(block, {*over_logits(block.forward), *repeated}))
    phases = {phase: in_chunks(region, positions) for phase, region in block.phases.items()}
    return replace(block, phases=phases)


def _repeats(block: Block) -> Iterator[tuple[Op, Op]]:
    """Each forward operator with each backward operator that computes the same values."""
    numbers: dict[Value, list[int]] = {}
    originals: dict[str, Op] = {}

    def number(value: Value) -> list[int]:
        return numbers.setdefault(value, [len(numbers)])

    for phase, region in block.phases.items():
        for op in region.ops:
            arguments = map_values((op.args, dict(op.kwargs)), number)
            key = repr((op.kind, arguments, op.stream, [result.type for result in op.results]))
            if key in originals:
                numbers.update(zip(op.results, map(number, originals[key].results), strict=True))
                if phase != "forward":
                    yield originals[key], op
            elif phase == "forward":
                originals[key] = op


def _repeating_once(block: Block) -> Block:
    first: dict[Op, Op] = {}
    same: dict[Value, Value] = {}
    for original, repeat in _repeats(block):
        if first.setdefault(original, repeat) is not repeat:
            same.update(zip(repeat.results, first[original].results, strict=True))
    backward = block.phases["backward"]
    ops = tuple(substitute(op, same) for op in backward.ops if same.keys().isdisjoint(op.results))
    return replace(block, phases={**block.phases, "backward": replace(backward, ops=ops)})
