"""The passes, in order. What the user left open is settled here, between them."""

from dataclasses import dataclass, replace

from shardwright.compiler.balance import balanced_cuts, cuts_within_layers
from shardwright.ir.diagnostics import Location
from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.strategy import DTYPES, Strategy
from shardwright.passes.backward import Backward
from shardwright.passes.base import History
from shardwright.passes.canonicalize import Canonicalize
from shardwright.passes.chunk_loss import ChunkLoss
from shardwright.passes.fold import Fold
from shardwright.passes.overlap import Overlap
from shardwright.passes.pipeline import Pipeline, cut_points
from shardwright.passes.precision import Precision
from shardwright.passes.recompute import Recompute
from shardwright.passes.schedule import Schedule
from shardwright.passes.schedule.orders import SCHEDULES, splits_backward
from shardwright.passes.split_backward import SplitBackward
from shardwright.passes.tensor import Tensor
from shardwright.passes.tensor.directives import splits_made
from shardwright.passes.zero import Zero


@dataclass(frozen=True)
class Lowered:
    program: Program
    strategy: Strategy
    """With every decision filled in."""
    history: History


def lower(traced: Graph, strategy: Strategy) -> Lowered:
    def origins(statement: str) -> dict[str, Location]:
        return {path: at for (kind, path), at in strategy.origins.items() if kind == statement}

    mesh = strategy.mesh
    history = History(replace(traced, mesh=mesh))
    graph: Graph = history.run(
        Canonicalize(fuse_attention=strategy.attention == "fused"),
        Fold(cuts=strategy.cuts or ()),
        Precision(dtype=DTYPES[strategy.precision]),
        Tensor(
            splits=strategy.splits,
            sequence=strategy.sequence,
            rules=strategy.rules,
            origins=origins("split"),
        ),
    )
    cuts, chunks = strategy.cuts, mesh.size("pp") * strategy.chunks
    if cuts is None and len(cut_points(graph)) < chunks - 1:
        # Too few layers. A cut inside one changes the blocks, so the passes start again.
        finer = Fold(cuts=cuts_within_layers(history["fold"])).apply(history["canonicalize"])
        return lower(traced, replace(strategy, cuts=balanced_cuts(finer, chunks)))
    if cuts is None:
        cuts = balanced_cuts(graph, chunks)
    order = SCHEDULES[strategy.schedule](mesh.size("pp"), strategy.chunks, 1)
    program: Program = history.run(
        Pipeline(cuts=cuts, origins=origins("cut")),
        Backward(),
        Recompute(
            modules=strategy.recompute,
            selective=strategy.selective,
            device=strategy.device,
            gathers=strategy.sequence,
            origins=origins("recompute"),
        ),
        *([ChunkLoss(positions=strategy.loss_chunk)] if strategy.loss_chunk else []),
        *([SplitBackward(gathers=strategy.sequence)] if splits_backward(order) else []),
        Schedule(kind=strategy.schedule, micro_batches=strategy.micro_batches),
        Zero(stage=strategy.zero),
        Overlap(),
    )
    splits = {**splits_made(graph, "tp"), **strategy.splits} if mesh.size("tp") > 1 else {}
    return Lowered(program, replace(strategy, splits=splits, cuts=cuts), history)
