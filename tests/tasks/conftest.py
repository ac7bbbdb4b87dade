import functools

import pytest

from tests.tasks.support import task_case


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    @functools.cache
    def make(name, **changes):
        return task_case(tmp_path_factory.mktemp(name), name, **changes)

    return make
