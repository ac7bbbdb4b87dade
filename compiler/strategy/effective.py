"""The way back: the config's keys as they stand once statements and the compiler had their say."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from shardwright.compiler.config import Config, LoadedConfig
from shardwright.compiler.config.keys import value_of
from shardwright.compiler.dsl.writer import format_strategy
from shardwright.compiler.strategy.files import model_statements, read_files
from shardwright.ir.strategy import Strategy


def parallel_settings(strategy: Strategy) -> dict[str, Any]:
    return {
        **dict(strategy.mesh.sizes),
        "zero": strategy.zero,
        "zero_group": strategy.zero_group,
        "keep_whole": strategy.keep_whole,
        "prefetch": strategy.prefetch,
        "sequence": strategy.sequence,
        "schedule": strategy.schedule,
        "chunks": strategy.chunks,
    }


def effective_config(config: Config, strategy: Strategy) -> Config:
    """`config` with the values that `strategy` holds, wherever they were set."""
    recompute = config.memory.recompute
    if not strategy.auto_recompute and "full" in (strategy.recompute, strategy.selective):
        recompute = "full" if strategy.recompute == "full" else "selective"
    offload = replace(config.memory.offload, **asdict(strategy.offload))
    samples = strategy.mesh.size("dp") * strategy.micro_batches * config.train.micro_batch
    return replace(
        config,
        parallel=replace(config.parallel, **parallel_settings(strategy)),
        memory=replace(
            config.memory, recompute=recompute, loss_chunk=strategy.loss_chunk, offload=offload
        ),
        train=replace(config.train, global_batch=samples),
        backend=replace(config.backend, attention=strategy.attention),
    )


def record_strategy(
    loaded: LoadedConfig,
    module: nn.Module,
    *,
    asked: Strategy,
    settled: Strategy,
    tuning: Iterable[str] = (),
) -> dict[str, str]:
    """config.yaml and strategy.sw, which together ask for `settled` again.

    `tuning` are the statements that say what is trained.
    """
    config = loaded.config
    if asked.loss_chunk is None and not settled.loss_chunk:
        settled = replace(settled, loss_chunk=None)  # Left open, it will be left whole again.
    if asked.recompute == "full":  # Spelled out as modules, these would contradict the config.
        settled = replace(settled, recompute="full")
    if asked.selective == "full":
        settled = replace(settled, selective="full")
    # The command line may have switched these off. In a file, they would then be errors.
    used = {"parallel.zero_group": asked.zero_group, "parallel.keep_whole": asked.keep_whole}
    idle = [key for key in used if used[key] is None and value_of(config, key) is not None]
    if any(file.adapted for file in read_files(config)):  # Its defaults could contradict them.
        idle.append("model.lora")
    # It may also have overruled the model's own block, which must not have its say again.
    standalone = model_statements(config) is not None
    return {
        "config.yaml": loaded.to_yaml(without=idle),
        "strategy.sw": format_strategy(settled, module, standalone=standalone, tuning=tuning),
    }
