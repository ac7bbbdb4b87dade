"""The canonicalize pass."""
