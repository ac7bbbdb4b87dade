import functools

import pytest

from tests.support.families import tiny_config
from tests.support.oracle import hugging_face_case


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A tiny model of a transformers family, with random weights and biases."""

    @functools.cache
    def make(name, **changes):
        return hugging_face_case(tmp_path_factory.mktemp(name), tiny_config(name, **changes))

    return make


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
