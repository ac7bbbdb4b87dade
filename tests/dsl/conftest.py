from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Tests write their .sw and YAML files under short relative names."""
    monkeypatch.chdir(tmp_path)
    return Path.cwd()


@pytest.fixture(autouse=True)
def without_gpus(monkeypatch):
    """A strategy's default device is the machine's."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
