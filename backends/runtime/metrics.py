"""The name that `monitor.metrics` has in release 0.1.0."""

from .monitor.metrics import *  # noqa: F403
