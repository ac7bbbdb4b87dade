"""The way back: the config's keys as they stand once statements and the compiler had their say."""

from dataclasses import asdict, replace
from typing import Any

from shardwright.compiler.config import Config
from shardwright.compiler.config.keys import value_of
from shardwright.ir.strategy import Strategy


def parallel_settings(strategy: Strategy) -> dict[str, Any]:
    return {
        **dict(strategy.mesh.axes),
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


def idle_keys(config: Config, strategy: Strategy) -> list[str]:
    """The keys that were set and then switched off. In a file, they would be errors."""
    used = {"parallel.zero_group": strategy.zero_group, "parallel.keep_whole": strategy.keep_whole}
    return [key for key in used if used[key] is None and value_of(config, key) is not None]
