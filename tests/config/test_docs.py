import re
import shlex
from pathlib import Path

import yaml

from shardwright.compiler.config import load_configs
from shardwright.compiler.config.keys import KEY_TYPES, default_of

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "config.md").read_text(encoding="utf-8")


def test_the_reference_lists_exactly_the_keys_with_their_defaults():
    pages = (page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    keys = "".join(page.partition("\n## Keys\n")[2].partition("\n## ")[0] for page in pages)
    rows = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", keys, re.MULTILINE))
    assert set(rows) == set(KEY_TYPES)
    del rows["out"]
    for key, text in rows.items():
        default = default_of(key)
        assert yaml.safe_load(text) == (list(default) if isinstance(default, tuple) else default)


def test_the_examples_load(write):
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", REFERENCE, re.DOTALL):
        write(name, text)
    commands = re.findall(r"^compile conf=(.*)", REFERENCE, re.MULTILINE)
    assert commands
    for command in commands:
        conf, *words = shlex.split(command, comments=True)
        overrides = [word for word in words if not word.startswith("-")]
        load_configs(conf, overrides, multirun="--multirun" in words)
