import pytest

from tests.probes import nets
from tests.support.oracle import module_case


@pytest.fixture
def faulty(tmp_path):
    def make(fault=None):
        model = {"module": {"_target_": f"{nets.__name__}.Net", "fault": fault}}
        return module_case(tmp_path, nets.Net(fault), model)

    return make
