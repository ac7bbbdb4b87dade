"""The passes, in order. What the user left open is settled here, between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardwright.compiler.balance import balanced_cuts, cuts_within_layers
from shardwright.compiler.budget import Reconsider, Trials, settle_memory
from shardwright.ir.diagnostics import Location
from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.strategy import DTYPES, Strategy
from shardwright.passes.backward import Backward
from shardwright.passes.base import History, Pass
from shardwright.passes.canonicalize import Canonicalize
from shardwright.passes.chunk_loss import ChunkLoss
from shardwright.passes.context import Context
from shardwright.passes.debug import CollectProbes, DetectNan, Watch
from shardwright.passes.documents import MaskDocuments
from shardwright.passes.evaluate import Evaluate
from shardwright.passes.expert_parallel import DispatchExperts
from shardwright.passes.experts import BalanceLoss, OpenExperts
from shardwright.passes.fold import Fold
from shardwright.passes.fuse import Fuse
from shardwright.passes.hide import HideCollectives
from shardwright.passes.matmul import ChooseMatmuls
from shardwright.passes.memory import StagePlan, plan_memory
from shardwright.passes.muon import ChooseMatrices, settled
from shardwright.passes.offload import OffloadActivations
from shardwright.passes.overlap import Overlap
from shardwright.passes.pipeline import Pipeline, cut_points
from shardwright.passes.precision import Precision
from shardwright.passes.recompute import Recompute
from shardwright.passes.schedule import Schedule
from shardwright.passes.schedule.orders import SCHEDULES, splits_backward
from shardwright.passes.split_backward import SplitBackward
from shardwright.passes.tensor import Tensor
from shardwright.passes.tensor.directives import splits_made
from shardwright.passes.z_loss import ZLoss
from shardwright.passes.zero import Zero


@dataclass(frozen=True)
class Lowered:
    program: Program
    strategy: Strategy
    """With every decision filled in."""
    history: History
    memory: list[StagePlan]


def lower(traced: Graph, strategy: Strategy, reconsider: Reconsider | None = None) -> Lowered:
    """With `reconsider`, the error for a plan above its budget names settings that fit."""
    mesh = strategy.mesh
    history = History(replace(traced, mesh=mesh))
    graph: Graph = history.run(canonicalizing(strategy), *folding(strategy), *splitting(strategy))
    cuts, chunks = strategy.cuts, mesh.size("pp") * strategy.chunks
    if cuts is None and len(cut_points(graph)) < chunks - 1:
        # Too few layers. A cut inside one changes the blocks, so the passes start again.
        cuts = finer_cuts(history["canonicalize"], history["fold"], chunks)
        return lower(traced, replace(strategy, cuts=cuts), reconsider)
    if cuts is None:
        cuts = balanced_cuts(graph, chunks)
    differentiated: Graph = history.run(*differentiating(strategy, cuts))
    strategy = settle_memory(Trials(differentiated, after_backward), strategy, reconsider)
    program: Program = history.run(*after_backward(strategy))
    splits = {**splits_made(graph, "tp"), **strategy.splits} if mesh.size("tp") > 1 else {}
    memory = plan_memory(program, strategy.device, strategy.moments, strategy.background_saves)
    muon = strategy.muon and settled(strategy.muon, graph)
    return Lowered(program, replace(strategy, splits=splits, cuts=cuts, muon=muon), history, memory)


def finer_cuts(canonical: Graph, folded: Graph, chunks: int) -> tuple[str, ...]:
    return balanced_cuts(Fold(cuts=cuts_within_layers(folded)).apply(canonical), chunks)


def canonicalizing(strategy: Strategy) -> Pass[Graph, Graph]:
    return Canonicalize(fuse_attention=strategy.attention == "fused")


def folding(strategy: Strategy) -> Iterator[Pass[Graph, Graph]]:
    if muon := strategy.muon:
        stated = {**muon.by_module, **muon.by_group, **dict.fromkeys(muon.vectors, False)}
        yield ChooseMatrices(steps=muon.steps, stated=stated)
    yield Fold(cuts=strategy.cuts or ())
    if strategy.mask_documents:
        yield MaskDocuments(rules=strategy.rules)
    yield Precision(dtype=DTYPES[strategy.precision])
    if strategy.balance_loss:
        yield BalanceLoss(weight=strategy.balance_loss)


def splitting(strategy: Strategy) -> Iterator[Pass[Graph, Graph]]:
    if strategy.mesh.size("cp") > 1:
        yield Context(rules=strategy.rules)
    yield Tensor(
        splits=strategy.splits,
        sequence=strategy.sequence,
        rules=strategy.rules,
        origins=_origins(strategy, "split"),
    )


def differentiating(strategy: Strategy, cuts: tuple[str, ...]) -> Iterator[Pass[Graph, Graph]]:
    yield Pipeline(cuts=cuts, origins=_origins(strategy, "cut"))
    yield OpenExperts()
    if strategy.mesh.ep > 1:
        yield DispatchExperts(load=strategy.expert_load)
    named = (strategy.recompute, strategy.selective, strategy.watch)
    yield Fuse(
        modules=frozenset(module for each in named if each != "full" for module in each),
        stages=strategy.zero_stages,
        keep_whole=strategy.keep_whole,
    )
    yield Backward()
    if strategy.watch:
        yield Watch()


def after_backward(strategy: Strategy) -> Iterator[Pass[Any, Any]]:
    """These decide what is in memory when, so a budget's search runs them many times."""
    yield from finishing_blocks(strategy)
    yield from _scheduling(strategy)


def finishing_blocks(strategy: Strategy) -> Iterator[Pass[Graph, Graph]]:
    if strategy.z_loss:
        yield ZLoss(weight=strategy.z_loss)
    yield Recompute(
        modules=strategy.recompute,
        selective=strategy.selective,
        device=strategy.device,
        gathers=strategy.sequence,
        origins=_origins(strategy, "recompute"),
    )
    if strategy.loss_chunk:
        yield ChunkLoss(positions=strategy.loss_chunk)
    if splits_backward(SCHEDULES[strategy.schedule](strategy.mesh.size("pp"), strategy.chunks, 1)):
        yield SplitBackward(gathers=strategy.sequence)
    if strategy.detect_nan:
        yield DetectNan()
    if strategy.matmul == "auto" and strategy.device == "cpu":
        yield ChooseMatmuls()
    if strategy.mesh.size("tp") > 1 or strategy.mesh.ep > 1:
        yield HideCollectives()


def _scheduling(strategy: Strategy) -> Iterator[Pass[Any, Any]]:
    yield Schedule(kind=strategy.schedule, micro_batches=strategy.micro_batches)
    yield Zero(
        stage=strategy.zero,
        stages=strategy.zero_stages,
        group=strategy.zero_group,
        keep_whole=strategy.keep_whole,
        offload=strategy.offload,
        reduce=strategy.reduce_precision,
    )
    if strategy.offload.activations != "none":
        yield OffloadActivations(tier=strategy.offload.activations)
    yield Overlap(prefetch=strategy.prefetch)
    if strategy.watch or strategy.detect_nan:
        yield CollectProbes(watched=strategy.watch, detect_nan=strategy.detect_nan)
    if strategy.evaluates:
        yield Evaluate(prefetch=strategy.prefetch)


def _origins(strategy: Strategy, statement: str) -> dict[str, Location]:
    return {path: at for (kind, path), at in strategy.origins.items() if kind == statement}
