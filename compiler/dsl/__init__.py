"""The language for models and strategies."""

from shardwright.compiler.dsl.model import build_model

__all__ = ["build_model"]
