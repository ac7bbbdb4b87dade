"""The balance loss: a penalty on routers that send a sample's tokens to few of their experts."""

from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from shardwright.ir.builder import Builder, rewrite
from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Block, Graph, Op, Value
from shardwright.ir.types import TensorType
from shardwright.passes import dataflow
from shardwright.passes.backward import needs_of_calls
from shardwright.passes.base import Pass
from shardwright.passes.canonicalize.spellings import reshape
from shardwright.passes.costs import matmul_flops
from shardwright.passes.errors import source_of
from shardwright.passes.experts.opening import has_experts

_KEY = "train.balance_loss"


@dataclass(frozen=True)
class BalanceLoss(Pass[Graph, Graph]):
    """Marks each router, so that its own layer's backward adds the penalty's gradient.

    Nothing more passes between stages, and the loss that a program reports stays the cross-entropy.
    """

    name = "balance-loss"
    requires = frozenset({"fold"})
    precedes = frozenset({"context", "tensor", "open-experts"})
    weight: float = 0.0

    def apply(self, graph: Graph) -> Graph:
        if not has_experts(graph):
            raise UserError("the model has no experts to balance", key=_KEY, help="leave it out")
        if not _reaches_training(graph):
            raise UserError(
                "the balance loss reaches no trained parameter",
                key=_KEY,
                note="every router is frozen, and so is all that comes before one",
                help="leave it out",
            )
        head = graph.block_of(graph.calls[-1]).forward
        targets = next(op.result for op in head.ops if op.kind == "batch" and "targets" in op.args)
        mark = partial(self._marked, targets=targets.type)
        blocks = {
            name: Block(block.name, {"forward": rewrite(block.forward, mark)})
            for name, block in graph.blocks.items()
        }
        return replace(graph, blocks=blocks)

    def _marked(self, b: Builder, op: Op, targets: TensorType) -> Value | None:
        if op.kind != "experts":
            return None
        x, chosen, weights, up, *rest = op.args
        if x.shape[0] != targets.numel:
            raise _refusal(op, f"they take {x.shape[0]} tokens, and the loss has {targets.numel}")
        experts = up.shape[0]
        logits, is_sigmoid = _router(b, op)
        batch = b.declare("batch", "targets", type=targets, name="targets")
        counts = b("count_choices", chosen, batch, experts)
        counts.name = "choices"
        options = {"weight": self.weight, **({"sigmoid": True} if is_sigmoid else {})}
        logits = reshape(b, logits, (targets.numel, experts))
        marked = b("balanced", weights, logits, counts, batch, **options)
        marked.name = weights.name
        return b.append(replace(op, args=(x, chosen, marked, up, *rest)))[0]


def _reaches_training(graph: Graph) -> bool:
    for call, needs in zip(graph.calls, needs_of_calls(graph), strict=True):
        body = graph.block_of(call).forward
        if not needs.values(body).isdisjoint(op.args[2] for op in body.ops if op.kind == "experts"):
            return True
    return False


def _router(b: Builder, op: Op) -> tuple[Value, bool]:
    """The nearest product behind the experts' weights that gives a token a number for each expert,
    and whether a sigmoid lies between the two."""
    x, _, weights, up = op.args[:4]
    pending, seen = deque([(weights, False)]), {weights}
    while pending:
        value, is_sigmoid = pending.popleft()
        source = b.producers.get(value)
        if source is None or not dataflow.passes_gradient(source):
            continue
        if not matmul_flops(source):
            new = [v for v in source.operands if dataflow.is_differentiable(v) and v not in seen]
            pending += [(operand, is_sigmoid or source.kind == "sigmoid") for operand in new]
            seen.update(new)
        elif value.shape[-1] == up.shape[0] and value.type.numel == x.shape[0] * up.shape[0]:
            return value, is_sigmoid
    raise _refusal(op, f"their weights come from no linear layer with {up.shape[0]} outputs")


def _refusal(op: Op, reason: str) -> UserError:
    return UserError(
        f"these experts cannot be balanced: {reason}",
        at=source_of(op),
        key=_KEY,
        note="the router must score each expert, and lie on the same side of every cut as they do",
        help=f"set {_KEY}=0",
    )
