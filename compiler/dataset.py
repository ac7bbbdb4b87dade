"""`data.dataset`: the user's files that a program needs in order to construct it anywhere."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardwright.compiler.config.nodes import absolute
from shardwright.compiler.models.user_module import targets_in
from shardwright.ir.diagnostics import Location, UserError

_TAKEN = ("blocks", "imports", "runtime", "stages")
"""The program's own modules."""


def find_modules(settings: dict[str, Any], folder: Path, key: str = "data.dataset") -> list[Path]:
    """The files of `folder` that the targets name, and all that these import from it."""
    if not isinstance(settings.get("_target_"), str):
        help = "name the class as in `dataset: {_target_: stories.Stories}`"
        raise UserError(f"`{key}` has no `_target_`", key=key, help=help)
    wanted = [target.replace(":", ".") for target in targets_in(settings)]
    files: list[Path] = []
    while wanted:
        name = wanted.pop()
        for path in _files_of(name, folder):
            if (package := name.partition(".")[0]) in _TAKEN:
                message = f"the program has a module `{package}` of its own"
                raise UserError(message, at=Location(str(path)), help="give yours another name")
            if path not in files:
                files.append(path)
                wanted += _imported_by(path)
    return files


def with_absolute_paths(value: Any, folder: Path) -> Any:
    """An argument with a dot or a slash that names a file or folder there is taken for a path."""
    if isinstance(value, dict):
        return {
            key: each if key == "_target_" else with_absolute_paths(each, folder)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [with_absolute_paths(each, folder) for each in value]
    is_spelt_so = isinstance(value, str) and {".", "/"} & set(value) and value.strip("./\0")
    if is_spelt_so and os.path.exists(folder / os.path.expanduser(value)):
        return str(absolute(value, folder))
    return value


def _files_of(name: str, folder: Path) -> list[Path]:
    """A module, or all of the package that it is in."""
    first, *rest = name.split(".")
    package, module = folder / first, folder / f"{first}.py"
    if not first.isidentifier():
        return []
    if module.is_file() and not (package / "__init__.py").is_file():
        return [module]
    # A folder with no __init__.py may only share its name with an installed package.
    inner = (package / rest[0], package / f"{rest[0]}.py") if rest else ()
    is_package = any(path.exists() for path in (package / "__init__.py", *inner))
    return sorted(package.rglob("*.py")) if is_package else []


def _imported_by(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        at = Location(str(path), error.lineno or 0, error.text or "")
        raise UserError(f"cannot import {path.name}: {error.msg}", at=at) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        if any(name.partition(".")[0] == "shardwright" for name in names):
            raise UserError(
                f"{path.name} imports `shardwright`, which the program will not have",
                at=Location(str(path), node.lineno),
                help="keep the dataset in a file that does not import it",
            )
        yield from names
