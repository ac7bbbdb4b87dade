"""The name that `checkpoint.storage` has in release 0.1.0."""

from .checkpoint.storage import *  # noqa: F403
