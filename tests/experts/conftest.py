from tests.check.conftest import checked  # noqa: F401
