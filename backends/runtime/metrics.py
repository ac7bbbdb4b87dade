"""The name that `monitor.metrics` has in release 0.1.0."""

from .monitor.metrics import QUIET_SECONDS, Metrics

__all__ = ["QUIET_SECONDS", "Metrics"]
