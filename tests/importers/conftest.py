import json

import pytest

from shardwright.compiler.cli import main
from shardwright.compiler.config import load_configs
from shardwright.compiler.importers import translate
from shardwright.compiler.importers.translation import Verdict


class Imported:
    def __init__(self, source, out):
        assert main(["import", str(source), "--out", str(out), "--force"]) == 0
        self.path, self.translation = out, translate(source)
        settled = {name for rows in self.translation.rows.values() for name in rows}
        assert settled >= set(self.translation.values), "a key was dropped in silence"
        self.unsupported = set(self.translation.rows[Verdict.UNSUPPORTED])
        self.open = set(self.translation.rows[Verdict.OPEN])

    def load(self, *overrides):
        model = [] if "model.spec" in self.translation.settings else ["model.spec=gpt"]
        return load_configs(self.path, [*model, *overrides])[0]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported(tmp_path):
    """Takes a DeepSpeed config as a mapping, or any file's bytes or text."""

    def run(content, name="source"):
        content = json.dumps(content) if isinstance(content, dict) else content
        source = tmp_path / name
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Imported(source, tmp_path / "imported.yaml")

    return run
