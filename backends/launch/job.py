"""What a scheduler is asked for: how many nodes, and how many ranks on each."""

from dataclasses import dataclass

from shardwright.backends.runtime.errors import counted
from shardwright.ir.diagnostics import UserError
from shardwright.ir.strategy import Mesh, Strategy


def ranks_per_node(mesh: Mesh, devices: int) -> int:
    """The most that give all nodes the same number of whole tensor groups, and at least one group.

    The ranks of a tensor group are consecutive, and so are those of a node.
    """
    group = mesh.size("tp")
    sizes = range(group, min(devices, mesh.world_size) + 1, group)
    return max((size for size in sizes if mesh.world_size % size == 0), default=group)


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    nodes: int
    ranks_per_node: int
    devices_per_node: int
    on_gpus: bool

    @classmethod
    def of(cls, name: str, strategy: Strategy) -> "Job":
        ranks = ranks_per_node(strategy.mesh, strategy.devices_per_node)
        return cls(
            name=name,
            nodes=strategy.mesh.world_size // ranks,
            ranks_per_node=ranks,
            devices_per_node=strategy.devices_per_node,
            on_gpus=strategy.device == "cuda",
        )

    def __str__(self) -> str:
        ranks = counted(self.ranks_per_node, "GPU" if self.on_gpus else "CPU rank")
        return f"{counted(self.nodes, 'node')} of {ranks}"


def one_line(text: str, key: str) -> str:
    """Refuses text that would not stay on its line, or that no scheduler takes."""
    if not text.strip() or not text.isprintable():
        raise UserError(f"`{key}` must be printable text on one line, not {text!r}", key=key)
    return text
