"""Merges the config's keys and the strategy files into one `Strategy`."""

from shardwright.compiler.strategy.effective import (
    effective_config,
    parallel_settings,
    record_strategy,
)
from shardwright.compiler.strategy.resolve import resolve_strategy

__all__ = ["effective_config", "parallel_settings", "record_strategy", "resolve_strategy"]
