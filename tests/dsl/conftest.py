from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Tests write their .sw and YAML files under short relative names."""
    monkeypatch.chdir(tmp_path)
    return Path.cwd()
