"""The name that `data.tokens` has in release 0.1.0."""

from .data.tokens import *  # noqa: F403
