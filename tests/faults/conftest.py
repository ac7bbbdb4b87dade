import pytest

from tests.faults.support import compile_gpt


@pytest.fixture(scope="session")
def split_gpt(tmp_path_factory):
    """A program of two tensor-parallel ranks. Give each run a folder of its own."""
    return compile_gpt(tmp_path_factory.mktemp("split") / "out", "parallel.tp=2")
