"""Models with their data, for any test that compiles one."""

import functools

import pytest
import torch

from tests.support import nets
from tests.support.families import tiny_config
from tests.support.oracle import hugging_face_case, module_case


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A tiny model of a transformers family, with random weights and biases."""

    @functools.cache
    def make(name, **changes):
        return hugging_face_case(tmp_path_factory.mktemp(name), tiny_config(name, **changes))

    return make


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """One of the hand-written models, by its class's name."""

    @functools.cache
    def make(name, **arguments):
        torch.manual_seed(0)
        model = {"module": {"_target_": f"{nets.__name__}.{name}", **arguments}}
        return module_case(tmp_path_factory.mktemp(name), getattr(nets, name)(**arguments), model)

    return make
