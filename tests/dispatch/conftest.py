import functools

import pytest
import torch

from tests.dispatch.nets import Steered
from tests.experts.support import mixture_case
from tests.support.oracle import module_case


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    @functools.cache
    def make(family, **changes):
        return mixture_case(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def steered(tmp_path_factory):
    @functools.cache
    def make(**arguments):
        torch.manual_seed(0)
        model = {"module": {"_target_": "tests.dispatch.nets.Steered", **arguments}}
        return module_case(tmp_path_factory.mktemp("steered"), Steered(**arguments), model)

    return make
