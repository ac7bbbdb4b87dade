"""z-loss: a penalty on the square of each counted token's log-sum-exp."""

from dataclasses import dataclass, replace

from shardwright.ir.builder import Builder
from shardwright.ir.graph import Block, Graph, Op, Value
from shardwright.passes.base import Pass
from shardwright.passes.variants import with_blocks


@dataclass(frozen=True)
class ZLoss(Pass[Graph, Graph]):
    """Only the gradient changes, so the loss that a program reports stays the cross-entropy."""

    name = "z-loss"
    requires = frozenset({"backward"})
    precedes = frozenset({"recompute", "chunk-loss"})
    weight: float = 0.0

    def apply(self, graph: Graph) -> Graph:
        *others, head = map(graph.block_of, graph.calls)
        return with_blocks(graph, [*others, self._penalized(head)])

    def _penalized(self, head: Block) -> Block:
        # A split head's statistics hold the log-sum-exp already. A whole one must save it.
        b = Builder()
        log_sums: list[Value] = []
        for op in head.forward.ops:
            b.append(op)
            if op.kind == "cross_entropy":
                b.origin = op.origin
                log_sums.append(b("log_sums", op.args[0], op.results[1]))
                log_sums[-1].name = "log_sums"

        def penalize(op: Op) -> Op:
            if op.kind not in ("cross_entropy_backward", "merge_cross_entropy_backward"):
                return op
            return replace(op, args=(*op.args, *log_sums), kwargs={"z_loss": self.weight})

        backward = head.phases["backward"]
        return Block(
            head.name,
            {
                "forward": replace(head.forward, ops=tuple(b.ops)),
                "backward": replace(backward, ops=tuple(map(penalize, backward.ops))),
            },
        )
