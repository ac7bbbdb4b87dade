from tests.check.conftest import checked  # noqa: F401
from tests.dispatch.conftest import mixture  # noqa: F401
