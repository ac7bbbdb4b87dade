"""Models from Hugging Face, the DSL or the user's own code, and the weights they start from."""

from shardwright.compiler.models.load import Model, load_model

__all__ = ["Model", "load_model"]
