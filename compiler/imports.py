"""`model.imports`: the user's files that define `torch.library` operators and their rules."""

import ast
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

import torch

from shardwright.ir import operators
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Op
from shardwright.passes.errors import source_of

_KEY = "model.imports"
RULES = "SHARDING_RULES"

_modules: dict[bytes, ModuleType] = {}
"""The files that have run, by their source: torch lets an operator be defined only once."""
_published: set[str] = set()


@dataclass(frozen=True)
class Imports:
    sources: dict[str, bytes] = field(default_factory=dict)
    """By module name, in the order in which they are imported."""
    rules: dict[str, str] = field(default_factory=dict)
    """An einsum-like spec for each operator that has one, by its kind in the IR."""

    def mention(self, kind: str) -> bool:
        """Whether the files can be what defines an operator: they name it or its library."""
        words = {w for source in self.sources.values() for w in re.findall(rb"\w+", source)}
        return any(part.encode() in words for part in kind.split("."))


def load_imports(paths: Sequence[str | Path]) -> Imports:
    """Run each file, which registers its operators with torch."""
    sources: dict[str, bytes] = {}
    rules: dict[str, str] = {}
    for path in map(Path, paths):
        if path.suffix != ".py" or not path.stem.isidentifier() or path.stem in sources:
            raise UserError(
                f"`{path.name}` cannot be imported into the program",
                key=_KEY,
                help="name .py files whose names are Python identifiers and differ from each other",
            )
        try:
            sources[path.stem] = path.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}", key=_KEY) from None
        rules |= _rules_of(_run(path, sources[path.stem]), path)
    return Imports(sources, rules)


def check_operators(ops: Iterable[Op], imports: Imports) -> None:
    """Refuse operators that the program, which has only torch and these files, could not call."""
    for op in ops:
        if operators.is_aten(op.kind) and "." in op.kind and not imports.mention(op.kind):
            raise UserError(
                f"the program could not call the operator `{op.kind.replace('.', '::')}`",
                at=source_of(op),
                help="list the file that defines or imports it under `model.imports`",
            )
        check_operators((inner for region in op.regions for inner in region.ops), imports)


def _run(path: Path, source: bytes) -> ModuleType:
    module = _modules.get(source) or ModuleType(path.stem)
    # The model may import the file too, and must get this module; but never hide an installed one.
    if path.stem in _published or importlib.util.find_spec(path.stem) is None:
        sys.modules[path.stem] = module
        _published.add(path.stem)
    if source not in _modules:
        module.__file__ = str(path)
        try:
            tree = ast.parse(source, str(path))
            _check_standalone(tree, path)
            exec(compile(tree, str(path), "exec"), vars(module))  # noqa: S102
        except UserError:
            raise
        except Exception as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
            ]
            line = frames[-1].lineno if frames else getattr(error, "lineno", None)
            message = f"cannot import {path.name}: {type(error).__name__}: {error}"
            raise UserError(message, at=_line(path, line or 0), key=_KEY) from error
        _modules[source] = module
    return module


def _check_standalone(tree: ast.Module, path: Path) -> None:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names = (
            [node.module or ""]
            if isinstance(node, ast.ImportFrom)
            else [a.name for a in node.names]
        )
        for package in (name.partition(".")[0] for name in names):
            beside = (path.parent / f"{package}.py", path.parent / package / "__init__.py")
            if (
                package == "shardwright"
                or (isinstance(node, ast.ImportFrom) and node.level > 0)
                or any(file.is_file() for file in beside)
            ):
                raise UserError(
                    f"{path.name} imports `{package or '.'}`, which the program will not have",
                    at=_line(path, node.lineno),
                    note="the file is copied into the program by itself",
                    help="import only installed packages, and move what it needs into the file",
                )


def _rules_of(module: ModuleType, path: Path) -> dict[str, str]:
    rules = getattr(module, RULES, {})
    example = f'{RULES} = {{"mylib::swiglu": "... d, ... d -> ... d"}}'
    if not isinstance(rules, dict) or not all(isinstance(s, str) for r in rules.items() for s in r):
        raise UserError(
            f"`{RULES}` must map names to strings", at=Location(str(path)), help=example
        )
    for name in rules:
        namespace, _, operator = name.partition("::")
        if (
            namespace == "aten"
            or not operator
            or not hasattr(getattr(torch.ops, namespace), operator)
        ):
            message = f"`{RULES}` names `{name}`, which is not an operator of yours"
            raise UserError(message, at=Location(str(path)), help=example)
    return {name.replace("::", "."): spec for name, spec in rules.items()}


def _line(path: Path, number: int) -> Location:
    lines = path.read_text(errors="replace").splitlines()
    return Location(str(path), number, lines[number - 1] if 0 < number <= len(lines) else "")
