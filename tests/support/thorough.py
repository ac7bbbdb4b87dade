"""Cases that `make test` leaves to `make test-thorough`, since others of their test stand in."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)
