"""The language for models and strategies."""
