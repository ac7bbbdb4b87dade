"""Puts the `Strategy` together."""

from collections.abc import Sequence
from dataclasses import asdict

from torch import nn

from shardwright.backends.runtime.checkpoint.settings import wants_background
from shardwright.backends.runtime.modes import moment_kinds
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.dsl.statements import Shard, Statements
from shardwright.compiler.machine import planned_device
from shardwright.compiler.strategy.files import read_files
from shardwright.compiler.strategy.memory import (
    resolve_budget,
    resolve_host_budget,
    resolve_offload,
)
from shardwright.compiler.strategy.mesh import resolve_mesh, resolve_micro_batches
from shardwright.compiler.strategy.muon import resolve_muon
from shardwright.compiler.strategy.pipeline import resolve_chunks, resolve_cuts
from shardwright.compiler.strategy.recompute import recompute_settings, resolve_recompute
from shardwright.compiler.strategy.settings import Settings
from shardwright.compiler.strategy.tensor import resolve_sequence, resolve_splits
from shardwright.compiler.strategy.watch import resolve_watch
from shardwright.compiler.strategy.zero import resolve_zero, sort_shards
from shardwright.ir.strategy import Strategy


def merge_settings(
    loaded: LoadedConfig, files: Sequence[Statements], whole_shards: Sequence[Shard]
) -> Settings:
    return Settings(
        loaded,
        [
            *(setting for file in files for setting in file.settings),
            *(shard.stage for shard in whole_shards),
            *recompute_settings(files, loaded),
        ],
    )


def resolve_strategy(loaded: LoadedConfig, module: nn.Module) -> Strategy:
    """All that the user asked for. The command line wins; files must agree with each other."""
    config, tree = loaded.config, ModuleTree(module)
    files = read_files(config)
    whole_shards, partial_shards = sort_shards(files, tree)
    settings = merge_settings(loaded, files, whole_shards)
    mesh = resolve_mesh(settings)
    zero = resolve_zero(whole_shards, partial_shards, settings, tree)
    splits = resolve_splits(files, settings, tree)
    chunks = resolve_chunks(settings)
    cuts = resolve_cuts(files, settings, tree, chunks)
    recompute = resolve_recompute(files, settings, tree)
    places = {
        "split": {path: at for path, (_, at) in splits.items()},
        "cut": cuts,
        "recompute": recompute.places,
    }
    return Strategy(
        mesh=mesh,
        zero=zero.stage,
        zero_stages=zero.stages,
        zero_group=zero.group,
        keep_whole=zero.keep_whole,
        prefetch=settings["parallel.prefetch"],
        offload=resolve_offload(settings),
        precision=config.train.precision,
        reduce_precision=config.train.reduce_precision,
        schedule=settings["parallel.schedule"],
        chunks=chunks,
        micro_batches=resolve_micro_batches(settings, mesh),
        sequence=resolve_sequence(settings),
        attention=settings["backend.attention"],
        matmul=config.backend.matmul,
        tf32=config.backend.tf32,
        mask_documents=config.data.mask_documents,
        z_loss=config.train.z_loss,
        balance_loss=config.train.balance_loss,
        splits={path: kind for path, (kind, _) in splits.items()},
        cuts=tuple(cuts) if cuts or mesh.size("pp") * chunks == 1 else None,
        recompute=recompute.fully,
        selective=recompute.selectively,
        auto_recompute=config.memory.recompute == "auto",
        loss_chunk=settings["memory.loss_chunk"],
        expert_load=config.memory.expert_load,
        device=planned_device(config.cluster),
        moments=len(moment_kinds(asdict(config.optimizer))),
        muon=resolve_muon(files, loaded, tree),
        background_saves=wants_background(asdict(config.checkpoint)),
        budget=resolve_budget(config),
        budget_is_implied=config.memory.budget is None and config.memory.recompute == "auto",
        host_budget=resolve_host_budget(config),
        devices_per_node=config.cluster.devices_per_node,
        evaluates=config.eval.has_data,
        watch=resolve_watch(config.debug.watch, tree),
        detect_nan=config.debug.detect_nan,
        origins={(what, path): at for what in places for path, at in places[what].items()},
    )
