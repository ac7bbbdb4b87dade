"""Mixtures of experts: their balance loss, and their operator as the steps that a rank runs."""

from shardwright.passes.experts.balance import BalanceLoss
from shardwright.passes.experts.opening import OpenExperts

__all__ = ["BalanceLoss", "OpenExperts"]
