"""ZeRO: parameters go into flat buckets, and the transfers that they need around their uses.

Every transfer is awaited where it starts. The overlap pass moves the two apart.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardwright.ir.graph import Graph
from shardwright.ir.program import (
    Bucket,
    Program,
    Stage,
    Sum,
    SumCopies,
    SumReplicas,
    SumTied,
    has_gradients,
)
from shardwright.ir.strategy import Offload, Precision
from shardwright.ir.types import COPY
from shardwright.passes.base import Pass
from shardwright.passes.zero.brackets import insert_brackets
from shardwright.passes.zero.packing import Packing


@dataclass(frozen=True)
class Zero(Pass[Program, Program]):
    name = "zero"
    requires = frozenset({"schedule"})
    stage: int = 0
    stages: Mapping[str, int] = field(default_factory=dict)
    """By module, in place of `stage`."""
    group: int | None = None
    keep_whole: int | None = None
    offload: Offload = field(default_factory=Offload)
    reduce: Precision = "fp32"

    def apply(self, program: Program) -> Program:
        graph = program.graph
        dp = graph.mesh.data_ranks
        model = Bucket(
            "",
            (),
            self.stage,
            group=self.group if self.group != dp else None,
            params=self.offload.params,
            optimizer=self.offload.optimizer,
            reduce=self.reduce if dp > 1 else "fp32",
        )
        packing = Packing(graph, model, self.stages, self.keep_whole)
        shared = packing.shared_buckets(program.stages)
        stages = []
        for index, stage in enumerate(program.stages):
            mine = [bucket for bucket, holders in shared.items() if index in holders]
            stage = replace(stage, buckets=packing.stage_buckets(stage, mine))
            pools = [bucket for bucket in stage.buckets if bucket.is_pool]
            stage = insert_brackets(graph, stage, [*pools, *mine])
            *work, update = stage.step
            stages.append(replace(stage, step=(*work, *_sums(graph, stage, shared), update)))
        return replace(program, stages=tuple(stages))


def _sums(graph: Graph, stage: Stage, shared: dict[Bucket, tuple[int, ...]]) -> Iterator[Sum]:
    """The sums that gradients still owe once those within each ZeRO group are done."""
    if any(bucket.group and has_gradients(graph, bucket) for bucket in stage.buckets):
        yield SumReplicas()
    held = (graph.parameters[name] for bucket in stage.buckets for name in bucket.parameters)
    trained = {parameter.name: parameter for parameter in held if parameter.role == "trainable"}
    for axis, _ in graph.mesh.axes:
        if any(parameter.type.placement(axis) is COPY for parameter in trained.values()):
            yield SumCopies(axis)
    for bucket, holders in shared.items():
        if len(holders) > 1 and not trained.keys().isdisjoint(bucket.parameters):
            yield SumTied(bucket.name, holders)
