"""Hydra configs, composed and checked into typed dataclasses."""
