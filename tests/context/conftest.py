from tests.loss.conftest import checked, packed  # noqa: F401
