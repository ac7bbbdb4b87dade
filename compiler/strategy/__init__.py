"""Merges the config's keys and the strategy files into one `Strategy`."""

from shardwright.compiler.strategy.effective import effective_config, idle_keys, parallel_settings
from shardwright.compiler.strategy.resolve import resolve_strategy

__all__ = ["effective_config", "idle_keys", "parallel_settings", "resolve_strategy"]
