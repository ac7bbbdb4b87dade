"""Hydra configs, composed and checked into typed dataclasses."""

from shardwright.compiler.config.loading import LoadedConfig, load_configs
from shardwright.compiler.config.schema import Config

__all__ = ["Config", "LoadedConfig", "load_configs"]
