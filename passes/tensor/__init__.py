"""The tensor pass."""
