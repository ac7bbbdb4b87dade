"""The bytes that a rank of each stage sends in a step, by the link that carries them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from shardwright.compiler.inspect.collectives import Collective, list_collectives
from shardwright.ir import tiers
from shardwright.ir.extents import extent
from shardwright.ir.program import BucketOp, Program, SavedOp, Stage, Update, has_gradients
from shardwright.ir.strategy import Mesh, Strategy, Tier
from shardwright.passes.memory import StagePlan

_LINKS_TO: dict[Tier, tuple[str, ...]] = {"none": (), "cpu": ("host",), "nvme": ("host", "disk")}
_MESSAGES = {
    "forward": "activations for the next stage",
    "backward": "gradients on their way back",
}
_MOVES = {
    **dict.fromkeys(
        ["start_offload", "start_reload"], ("activations", "put away until the backward")
    ),
    "start_load": ("weights", "loaded for each use"),
    "start_unload": ("gradients", "added to their offloaded sum"),
}
_JOINED = "joins the slices in which a pipeline message came"


class _Flow(NamedTuple):
    link: str
    axis: str | None
    kind: str
    why: str


def describe_traffic(
    program: Program, strategy: Strategy, plans: Sequence[StagePlan], ranks_per_node: int
) -> list[dict[str, Any]]:
    """The largest first. The few bytes on which all ranks agree in a step are left out."""
    flows: dict[_Flow, list[float]] = defaultdict(lambda: [0.0] * len(program.stages))
    for row in list_collectives(program):
        if row.kind != "receive" and row.axis != "all":
            why = row.why
            if row.phase and not row.names:  # Of a pipeline message, whose reason names its cut.
                why = _MESSAGES[row.phase] if row.kind == "send" else _JOINED
            leaving = _share_leaving(row, program.graph.mesh, ranks_per_node)
            for link, share in (("intra_node", 1 - leaving), ("inter_node", leaving)):
                flow = _Flow(link, row.axis, row.kind.replace("_", "-"), why)
                flows[flow][row.stage] += share * _sent(row)
    for index, (stage, plan) in enumerate(zip(program.stages, plans, strict=True)):
        for links, what, why, nbytes in _offloaded(program, strategy, stage, plan):
            for link in links:
                flows[_Flow(link, None, what, why)][index] += nbytes
    return [
        {**flow._asdict(), "by_stage": list(map(round, sizes))}
        for flow, sizes in sorted(flows.items(), key=lambda each: -sum(each[1]))
        if any(sizes)
    ]


def _sent(row: Collective) -> float:
    """In a ring, a rank passes on every part but one; an all-reduce goes round twice."""
    if row.kind in ("send", "shift"):
        return row.nbytes * row.count
    rounds = 2 if row.kind == "all_reduce" else 1
    return rounds * row.nbytes * row.count * (1 - 1 / row.ranks)


def _share_leaving(row: Collective, mesh: Mesh, node: int) -> float:
    """The share of the stage's ranks whose successor in the group is on another node."""
    width = mesh.world_size // mesh.size("pp")
    first = row.stage * width
    if row.peers:
        successor = min(row.peers, key=lambda stage: (stage < row.stage, stage))
        shift, ranks = (successor - row.stage) * width, range(first, first + min(width, node))
        return sum(rank // node != (rank + shift) // node for rank in ranks) / len(ranks)
    stride = row.stride * mesh.stride(row.axis)
    if row.kind == "all_to_all":  # Each other rank gets an equal part.
        members = max(1, min(row.ranks, node // stride))
        return (row.ranks - members) / (row.ranks - 1)
    return _ring_share(first % node, width, row.ranks, stride, node)


@cache
def _ring_share(offset: int, width: int, size: int, stride: int, node: int) -> float:
    def successor(rank: int) -> int:
        return rank + stride * (1 - size if rank // stride % size == size - 1 else 1)

    ranks = range(min(width, math.lcm(node, size * stride)))
    leaving = sum((offset + rank) // node != (offset + successor(rank)) // node for rank in ranks)
    return leaving / len(ranks)


def _offloaded(
    program: Program, strategy: Strategy, stage: Stage, plan: StagePlan
) -> Iterator[tuple[tuple[str, ...], str, str, int]]:
    """The links, what crosses them in either direction, why, and its bytes."""
    if not (plan.host - plan.snapshot or plan.disk):
        return
    graph, step = program.graph, [item for item, _ in plan.timeline]
    for move, count in Counter(step[: step.index(Update())]).items():
        if isinstance(move, SavedOp | BucketOp) and move.action in tiers.STARTS:
            tier, nbytes = tiers.moved(graph, stage, move, strategy.device)
            yield _LINKS_TO[tier], *_MOVES[move.action], count * nbytes
    for bucket in (bucket for bucket in stage.buckets if has_gradients(graph, bucket)):
        size = extent(graph, bucket)
        links = _LINKS_TO[bucket.params] or _LINKS_TO[bucket.optimizer][:1]
        yield links, "weights", "stored after the update", tiers.weight_bytes(size)
        if bucket.optimizer == "nvme":
            nbytes = tiers.update_bytes(size, strategy.moments)
            yield ("disk",), "optimizer state", "paged through the host in the update", nbytes
