"""What each call returned on the ranks, put together and held against the plain model's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

import torch
from torch import Tensor

from shardwright.backends.runtime import zigzag
from shardwright.backends.runtime.boxes import find_boxes
from shardwright.compiler.check.boundaries import Boundary
from shardwright.compiler.check.job import Job
from shardwright.compiler.check.measure import (
    Key,
    Measurement,
    Sample,
    Values,
    Whole,
    assemble,
    measure,
)
from shardwright.compiler.check.messages import Piece, Record
from shardwright.compiler.check.plan import PHASES, Plan
from shardwright.compiler.check.report import Report
from shardwright.ir.graph import Phase
from shardwright.ir.types import PARTIAL, Shard, TensorType


class CallResults:
    def __init__(
        self, plan: Plan, job: Job, boundaries: Sequence[Boundary], report: Report
    ) -> None:
        self._plan, self._job, self._boundaries, self._report = plan, job, boundaries, report
        self._places = [plan.coordinates(rank) for rank in range(plan.ranks)]

    def compare(self, step: int, expected: Values, loss_scale: float) -> Iterator[Measurement]:
        last, mesh = len(self._plan.graph.calls) - 1, self._plan.graph.mesh
        for micro_batch in self._plan.watched:
            results: dict[tuple[int, int, int, Phase], dict[int, list[Tensor]]] = {}
            for rank, records in enumerate(self._job.ask("records", micro_batch)):
                for call, phase, tensors in self._attribute(rank, records):
                    if phase == "backward":
                        tensors = [tensor / loss_scale for tensor in tensors]
                    place = self._places[rank]
                    results.setdefault((place["dp"], place["cp"], call, phase), {})[rank] = tensors
            for dp in range(mesh.size("dp")):
                sample = Sample(dp, micro_batch)
                wanted = [
                    (Key.of(b, sample), b.phase, b.type, b.positions) for b in self._boundaries
                ]
                loss = self._plan.graph.block_of(self._plan.graph.calls[last]).forward.outputs[0]
                wanted.append((Key("loss", last, sample=sample), "forward", loss.type, None))
                for key, phase, local, dim in wanted:
                    assert isinstance(key.subject, int)
                    held = (
                        results.get((dp, cp, key.subject, phase), {})
                        for cp in range(mesh.size("cp"))
                    )
                    parts = [self._join(by_rank, key.position, local) for by_rank in held]
                    if key in expected and (whole := _across_positions(parts, dim)):
                        yield measure(step, key, whole, expected[key])

    def _attribute(
        self, rank: int, records: Sequence[Record]
    ) -> Iterator[tuple[int, Phase, list[Tensor]]]:
        """Under any schedule, one micro-batch meets a stage's calls in their order."""
        stage = self._places[rank]["pp"]
        for phase in PHASES:
            calls = self._plan.calls_of(stage, phase)
            planned = [self._plan.function(call, phase) for call in calls]
            ran = [record for record in records if record.function.endswith(f"_{phase}")]
            if [record.function for record in ran] != planned:
                self._report.note_other_calls(stage, phase)
                continue
            for call, record in zip(calls, ran, strict=True):
                yield call, phase, record.results

    def _join(
        self, results: Mapping[int, list[Tensor]], position: int, local: TensorType
    ) -> Whole | None:
        """One result of a call, from the ranks that ran it; None if it is not as compiled."""
        mesh = self._plan.graph.mesh
        parts = {rank: each[position] for rank, each in results.items() if position < len(each)}
        if len(parts) != mesh.size("tp") or any(p.shape != local.shape for p in parts.values()):
            return None
        if local.placement("tp") is PARTIAL:
            return Whole(torch.stack(list(parts.values())).sum(0))
        shards = {
            axis: {"dim": placement.dim, **asdict(placement.tiling)}
            for axis, placement in local.placements
            if isinstance(placement, Shard)
        }
        entry = {"shape": local.global_shape, "shards": shards}
        pieces = []
        for rank, part in parts.items():
            places = {axis: (self._places[rank][axis], mesh.size(axis)) for axis in shards}
            for box in find_boxes(entry, places, range(local.numel)):
                pieces.append((rank, Piece(box.offsets, box.view(part.flatten()))))
        return assemble(local.global_shape, pieces)


def _across_positions(parts: Sequence[Whole | None], dim: int | None) -> Whole | None:
    """From each rank of cp. With no dimension, the parts are the terms of a sum, as a loss is."""
    found = [part for part in parts if part]
    if len(found) < len(parts):
        return None
    if len(found) == 1:
        return found[0]
    by_rank = torch.stack([part.values for part in found])
    values = by_rank.sum(0) if dim is None else zigzag.joined(by_rank, dim)
    return replace(max(found, key=lambda part: part.spread), values=values)
