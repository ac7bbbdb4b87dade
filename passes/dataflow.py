"""Which values depend on what."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping

from shardwright.ir import operators
from shardwright.ir.graph import Graph, Op, Region, Value
from shardwright.ir.joined import keys_of

_SHAPE_ONLY = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"}
    | {"new_zeros", "new_ones", "new_full", "new_empty"}
)


def derived_from(region: Region, is_source: Callable[[Op], bool]) -> set[Value]:
    """The values that follow from the source leaves alone, with nothing random on the way."""
    found: set[Value] = set()
    for op in region.ops:
        if op.kind in operators.LEAVES:
            follows = is_source(op)
        else:
            follows = found.issuperset(op.operands) and not operators.is_random(op)
        if follows:
            found.update(op.results)
    return found


def constant_values(region: Region, buffers: Iterable[str]) -> set[Value]:
    """The values that are the same in every micro-batch of every step."""
    names = set(buffers)
    return derived_from(
        region,
        lambda op: (
            op.kind in ("constant", "scalar") or (op.kind == "weight" and op.args[0] in names)
        ),
    )


def static_values(region: Region) -> set[Value]:
    """The values that depend on no activation and no input: constants, weights and their kin."""
    return derived_from(region, lambda op: op.kind != "batch")


def token_free_values(region: Region) -> set[Value]:
    """The static values, and those that also depend on where documents and padding begin."""
    fields = operators.DOCUMENT_FIELDS | operators.PADDING_FIELDS
    return derived_from(region, lambda op: op.kind != "batch" or op.args[0] in fields)


def passes_gradient(op: Op) -> bool:
    return op.kind != "detach" and op.kind not in _SHAPE_ONLY


def is_differentiable(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def needing_gradient(
    region: Region, inputs: Iterable[Value], weights: Container[str]
) -> set[Value]:
    """The values through which a gradient can reach one of these inputs or weights."""
    found = set(inputs)
    for op in region.ops:
        if op.kind == "weight":
            needed = keys_of(op)[0] in weights
        else:
            needed = passes_gradient(op) and not found.isdisjoint(op.operands)
        if needed:
            found.update(filter(is_differentiable, op.results))
    return found


def depends_on(value: Value, producers: Mapping[Value, Op], weights: Container[str]) -> bool:
    """Whether a gradient can reach one of these weights from `value`."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        op = producers[current]
        if op.kind == "weight" and op.args[0] in weights:
            return True
        if is_differentiable(current) and passes_gradient(op):
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return False


def receiving_gradient(region: Region) -> set[Value]:
    """The values that a gradient reaches from the outputs."""
    found = set(region.outputs)
    for op in reversed(region.ops):
        if passes_gradient(op) and not found.isdisjoint(op.results):
            found.update(filter(is_differentiable, op.operands))
    return found


def buffer_names(graph: Graph) -> set[str]:
    return {name for name, parameter in graph.parameters.items() if parameter.role == "buffer"}


def shared_parameters(graph: Graph) -> set[str]:
    """The parameters that more than one call uses."""
    uses = Counter(name for call in graph.calls for name in call.weights.values())
    return {name for name, count in uses.items() if count > 1} - buffer_names(graph)
