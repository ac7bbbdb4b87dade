"""The parameters that stack experts, and their way from a bucket to a grouped product."""

from shardwright.ir.diagnostics import UserError
from shardwright.ir.dispatch import AXIS
from shardwright.ir.graph import Graph, Op, Region, Value
from shardwright.ir.operators import CONVERSIONS, FREE
from shardwright.ir.types import Shard, TensorType, Tiling
from shardwright.passes.errors import source_of

_KEY = "parallel.ep"
_KEEP_EXPERTS_APART = FREE | {*CONVERSIONS.values(), "to", "mask_padding"}


def deal_out(stack: TensorType, ranks: int) -> TensorType:
    return stack.distributed(AXIS, Shard(0, Tiling(stack.shape[0], (1,))), ranks)


def stacked_parameters(graph: Graph) -> set[str]:
    """Refuses a model whose experts cannot be dealt out to `ep` ranks."""
    keys = {name: _stacked_keys(block.forward) for name, block in graph.blocks.items()}
    stacked = {call.weights[key] for call in graph.calls for key in keys[call.block]}
    if not stacked:
        raise UserError(
            f"ep={graph.mesh.ep} has nothing to deal out: the model has no experts",
            key=_KEY,
            help=f"leave `{_KEY}` out; `parallel.zero` shards dense weights over dp",
        )
    for call in graph.calls:
        for key, name in call.weights.items():
            is_whole = key not in keys[call.block] or graph.parameters[name].role == "buffer"
            if name in stacked and is_whole:
                raise _needed_whole(f"`{name}` is needed whole in `{call.name}`")
    if (fewest := min(graph.parameters[name].type.shape[0] for name in stacked)) < graph.mesh.ep:
        raise UserError(
            f"ep={graph.mesh.ep} is more than the {fewest} experts of a layer",
            key=_KEY,
            help=f"set `{_KEY}` to {fewest} or less; `parallel.tp` splits each expert",
        )
    return stacked


def stacks_in(forward: Region) -> dict[Value, Op]:
    """Each value on the way from a weight to a grouped product, with the operator that makes it."""
    producers, found = forward.producers(), {}
    for product in (op for op in forward.ops if op.kind == "grouped_linear"):
        pending = _stacks_of(product)
        while pending:
            maker = producers.get(value := pending.pop())
            if maker is None or maker.kind not in {"weight", *_KEEP_EXPERTS_APART}:
                raise _needed_whole("the experts' matrices are computed", maker or product)
            found[value] = maker
            pending += maker.operands
    return found


def _stacks_of(op: Op) -> list[Value]:
    return [op.args[n] for n in (1, 3) if op.args[n]] if op.kind == "grouped_linear" else []


def _stacked_keys(forward: Region) -> set[str]:
    stacks = stacks_in(forward)
    keys = {op.args[0] for op in stacks.values() if op.kind == "weight"}
    whole = {op.result for op in forward.ops if op.kind == "weight" and op.args[0] in keys}
    for op in forward.ops:
        read = (stacks.keys() | whole).intersection(op.operands)
        if read.difference(_stacks_of(op)) and stacks.keys().isdisjoint(op.results):
            raise _needed_whole(f"`{op.kind}` reads all the experts' weights", op)
    return keys


def _needed_whole(message: str, op: Op | None = None) -> UserError:
    return UserError(
        message,
        at=source_of(op) if op else None,
        key=_KEY,
        note="a rank holds only its own experts, as parameters that nothing else reads",
        help=f"set {_KEY}=1; parallel.zero=3 shards any weight",
    )
