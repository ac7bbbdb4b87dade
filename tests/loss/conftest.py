import functools
from dataclasses import replace

import pytest
import torch

from tests.check.conftest import checked  # noqa: F401
from tests.loss import nets
from tests.support.oracle import module_case


@pytest.fixture(scope="session")
def packed(family, tmp_path_factory):
    """A family or one of `nets`, for two steps on short documents with some targets masked."""

    @functools.cache
    def make(name, **arguments):
        folder = tmp_path_factory.mktemp(name)
        if hasattr(nets, name):
            torch.manual_seed(0)
            model = {"module": {"_target_": f"{nets.__name__}.{name}", **arguments}}
            case = module_case(folder, getattr(nets, name)(**arguments), model)
        else:
            case = family(name, **arguments)
        return replace(case, steps=2, folder=folder).as_documents(folder)

    return make
