"""The memory inside a block: what each phase keeps, and how far its live bytes rise."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from shardwright.ir.footprint.allocations import Allocations, without_free_operators
from shardwright.ir.footprint.tensors import Storage
from shardwright.ir.graph import Block, Graph, Phase, Value
from shardwright.ir.strategy import DeviceKind

__all__ = ["Footprint", "Storage", "constants_bytes", "footprints"]


@dataclass(frozen=True)
class Footprint:
    """Of one phase of a block."""

    inputs: tuple[Storage, ...]
    """One for each input of the region. The caller holds them throughout."""
    outputs: tuple[Storage | None, ...]
    """Each may be an input's or a saved one. None is a view of a weight, constant or the batch."""
    saved: tuple[Storage, ...]
    """Alive after the phase, for a later one. Distinct, but each may be an input's, an output's or
    one that the earlier phase saved."""
    rise: int
    """The most by which live bytes exceed those at entry: the inputs, and what was saved before."""


@lru_cache(maxsize=256)
def footprints(block: Block, device: DeviceKind) -> Mapping[Phase, Footprint]:
    regions, same = without_free_operators(block.phases.values())
    allocations = Allocations(regions, device)
    found = {}
    inherited: list[Value] = []
    for phase, region in zip(block.phases, regions, strict=True):
        saved = [same.get(value, value) for value in block.saved(phase)]
        at_entry = allocations.nbytes([*region.inputs, *inherited])
        found[phase] = Footprint(
            inputs=allocations.storages(region.inputs),
            outputs=tuple(map(allocations.storage, region.outputs)),
            saved=allocations.storages(saved),
            rise=allocations.peak(region, inherited, saved) - at_entry,
        )
        inherited = saved
    return found


def constants_bytes(graph: Graph, device: DeviceKind) -> int:
    """What the graph's constants keep alive once they are computed."""
    return Allocations([graph.constants], device).nbytes(graph.constants.outputs)
