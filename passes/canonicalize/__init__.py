"""Canonicalize: one spelling for each operation, and no dead code."""

from dataclasses import dataclass, replace
from functools import partial

from shardwright.ir.builder import Builder, prune, rewrite
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Block, Graph, Op, Region, Value, map_values
from shardwright.passes import dataflow
from shardwright.passes.base import Pass
from shardwright.passes.canonicalize import arithmetic  # noqa: F401  (it adds its spellings)
from shardwright.passes.canonicalize.attention import canonical_attention
from shardwright.passes.canonicalize.idioms import recognize
from shardwright.passes.canonicalize.pieces import merge_pieces
from shardwright.passes.canonicalize.spellings import simplify


@dataclass(frozen=True)
class Canonicalize(Pass[Graph, Graph]):
    name = "canonicalize"
    precedes = frozenset({"fold"})
    fuse_attention: bool = True

    def apply(self, graph: Graph) -> Graph:
        (call,) = graph.calls
        trainable = {p.name for p in graph.parameters.values() if p.role == "trainable"}
        attention = partial(canonical_attention, fuse=self.fuse_attention, trainable=trainable)
        body = graph.block_of(call).forward
        for rule in (simplify, attention, partial(recognize, trainable=trainable)):
            body = rewrite(prune(body), rule)
        body = merge_pieces(_share_constants(prune(body), dataflow.buffer_names(graph)))

        used = {op.args[0]: op.result for op in body.ops if op.kind == "weight"}
        reached = dataflow.receiving_gradient(body)
        trained = {name for name in trainable if used.get(name) in reached}
        if not trained:
            raise UserError(
                "no parameter of the model gets a gradient from the loss",
                key="model",
                help="look for requires_grad=False, detach() and no_grad() before the logits",
            )
        # torch.optim leaves a parameter with no gradient alone, weight decay included.
        frozen = {
            name: replace(graph.parameters[name], role="frozen") for name in trainable - trained
        }
        return replace(
            graph,
            parameters={**graph.parameters, **frozen},
            blocks={call.block: Block(call.block, {"forward": body})},
            calls=(replace(call, weights={name: name for name in used}),),
        )


def _share_constants(region: Region, buffers: set[str]) -> Region:
    """Compute each constant once, so that the masks and tables of all layers become one."""
    constants = dataflow.constant_values(region, buffers)
    seen: dict[str, tuple[Value, ...]] = {}

    def share(_: Builder, op: Op) -> tuple[Value, ...] | None:
        if not constants.issuperset(op.results):
            return None
        is_neutral = op.kind == "mul" and op.args[1] == 1 and op.args[0].type == op.result.type
        if op.kind == "detach" or is_neutral:
            return op.operands
        key = repr((op.kind, map_values((op.args, op.kwargs), lambda v: [id(v)]), op.regions))
        first = seen.setdefault(key, op.results)
        return None if first is op.results else first

    return rewrite(region, share)
