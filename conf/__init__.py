"""Hydra groups, recipes and the shipped models."""
