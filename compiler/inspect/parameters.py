"""Where each parameter lives: on which stages, how it is split, and what ZeRO does with it."""

from dataclasses import dataclass, replace

from shardwright.compiler.inspect.names import family
from shardwright.compiler.inspect.selection import Selection
from shardwright.ir.extents import extent
from shardwright.ir.graph import Role
from shardwright.ir.program import Program
from shardwright.ir.strategy import Tier
from shardwright.ir.types import TensorType


@dataclass(frozen=True)
class Placed:
    """Parameters that differ only in their layer."""

    names: tuple[str, ...]
    type: TensorType
    role: Role
    stages: tuple[int, ...]
    """Each holds all of `names`. Empty for a parameter that the model does not use."""
    zero: int = 0
    owners: int = 1
    """The data-parallel ranks among which its bucket is sliced."""
    params: Tier = "none"
    optimizer: Tier = "none"
    by_muon: bool = False


def list_parameters(program: Program, selection: Selection | None = None) -> list[Placed]:
    """Stage by stage, in the model's order. Buffers are included."""
    graph, selection = program.graph, selection or Selection()
    found = {
        name: Placed((name,), parameter.type, parameter.role, (), by_muon=parameter.muon_steps > 0)
        for name, parameter in graph.parameters.items()
    }
    for index, stage in enumerate(program.stages):
        for bucket in stage.buckets:
            owners = extent(graph, bucket).owners
            for name in bucket.parameters:
                row = replace(found[name], stages=(*found[name].stages, index))
                if row.role != "buffer":
                    row = replace(row, zero=bucket.zero, owners=owners, params=bucket.params)
                if row.role == "trainable":
                    row = replace(row, optimizer=bucket.optimizer)
                found[name] = row

    alike: dict[Placed, list[str]] = {}
    for name, row in found.items():
        if selection.has(name) and selection.stage in (None, *row.stages):
            alike.setdefault(replace(row, names=(family(name),)), []).append(name)
    rows = (replace(row, names=tuple(names)) for row, names in alike.items())
    return sorted(rows, key=lambda row: min(row.stages, default=len(program.stages)))
