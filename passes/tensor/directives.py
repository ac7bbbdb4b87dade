"""The user's `split` statements as demands on parameters, and the outcome in the same words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardwright.ir import paths
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Graph
from shardwright.ir.strategy import SplitKind
from shardwright.ir.types import Shard


@dataclass(frozen=True)
class Matrix:
    """A parameter that a module applies as a linear map or an embedding table."""

    module: str
    parameter: str
    column_dim: int
    """The dimension of its output features. Its rows are the other one."""


def matrices(graph: Graph) -> Iterator[Matrix]:
    for call in graph.calls:
        body = graph.block_of(call).forward
        weights = {op.result: op.args[0] for op in body.ops if op.kind == "weight"}
        for op in body.ops:
            if op.kind == "copy_to" and op.args[0] in weights:
                weights[op.result] = weights[op.args[0]]
            if op.kind not in ("linear", "lookup"):
                continue
            weight = op.args[1 if op.kind == "linear" else 0]
            if weight in weights and weight.ndim == 2:
                column_dim = int(op.kind == "lookup" or op.kwargs.get("transposed", False))
                module = paths.absolute(op.origin.module, call.module)
                yield Matrix(module, call.weights[weights[weight]], column_dim)


def allowed_dims(
    graph: Graph, splits: Mapping[str, SplitKind], origins: Mapping[str, Location]
) -> dict[str, frozenset[int]]:
    """For each parameter that a statement touches, the dimensions that may be split."""
    found = list(matrices(graph))
    allowed: dict[str, frozenset[int]] = {}
    asked_by: dict[str, str] = {}
    for module, kind in splits.items():
        own = [matrix for matrix in found if matrix.module == module]
        if kind == "none":
            inside = [name for name in graph.parameters if paths.is_within(name, module)]
            wanted = dict.fromkeys([*inside, *(m.parameter for m in own)], frozenset[int]())
        elif own:
            wanted = {m.parameter: frozenset({m.column_dim ^ (kind == "row")}) for m in own}
        else:
            inside = [m.module for m in found if paths.is_within(m.module, module)]
            raise UserError(
                f"`{module}` has no matrix of its own to split by {kind}",
                at=origins.get(module),
                help=f"name a linear layer inside it, such as `{inside[0]}`"
                if inside
                else "name a linear layer or an embedding that the model uses",
            )
        for name, dims in wanted.items():
            if allowed.setdefault(name, dims) != dims:
                raise UserError(
                    f"`{asked_by[name]}` and `{module}` ask for different splits of `{name}`",
                    at=[origins[m] for m in (asked_by[name], module) if m in origins],
                    note="an embedding's rows are the columns of a linear layer tied to it",
                    help="keep one of the two statements",
                )
            asked_by[name] = module
    return allowed


def splits_made(graph: Graph, axis: str) -> dict[str, SplitKind]:
    """How each module's matrix is split. A module whose matrices differ is left out."""
    kinds: dict[str, set[SplitKind]] = {}
    for matrix in matrices(graph):
        placement = graph.parameters[matrix.parameter].type.placement(axis)
        kind: SplitKind = "none"
        if isinstance(placement, Shard):
            kind = "column" if placement.dim == matrix.column_dim else "row"
        kinds.setdefault(matrix.module, set()).add(kind)
    split = {
        prefix
        for name, parameter in graph.parameters.items()
        if isinstance(parameter.type.placement(axis), Shard)
        for prefix in paths.prefixes(name)
    }
    # To replicate a module is to replicate all that is inside it.
    return {
        module: kind
        for module, (kind, *others) in kinds.items()
        if module and not others and not (kind == "none" and module in split)
    }
