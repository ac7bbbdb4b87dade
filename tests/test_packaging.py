import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_has_every_package():
    """An editable install finds a package that the list leaves out."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join(("shardwright", *file.parent.relative_to(ROOT).parts))
        for folder in listed["package-dir"].values()
        for file in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(listed["packages"])
