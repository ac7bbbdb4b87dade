"""The PyTorch emitter: a Program as source files that need nothing of Shardwright to run."""

import re
from collections.abc import Mapping
from importlib import resources

from shardwright.backends.pytorch.blocks import emit_blocks
from shardwright.backends.pytorch.source import Lines, literal
from shardwright.backends.pytorch.stages import emit_stages
from shardwright.ir.program import Program

_RUNTIME_IMPORT = re.compile(r"^\s*from (?:runtime\.?|\.)(\w*) import ([\w, ]*)", re.MULTILINE)


def emit_source(program: Program, imports: Mapping[str, bytes] = {}) -> dict[str, str | bytes]:
    """Each Python file of the program, by its path. `imports` are the user's, by module name."""
    train = resources.files(__name__).joinpath("train.py.template").read_text("utf-8")
    files = {"train.py": train, "blocks.py": emit_blocks(program.graph, bool(imports))}
    stages = emit_stages(program)
    runtime = _runtime_used_by(
        [*files.values(), *re.findall(r"from runtime.*", "".join(stages.values()))]
    )
    return {**files, **runtime, **stages, **_users_files(imports)}


def _users_files(imports: Mapping[str, bytes]) -> dict[str, str | bytes]:
    if not imports:
        return {}
    package = Lines()
    package.docstring("The model's own operators. Importing a file registers them with torch.")
    package.add("", "from importlib import import_module", "")
    package.add(*(f"import_module({literal(f'.{name}').text}, __name__)" for name in imports))
    copies = {f"imports/{name}.py": source for name, source in imports.items()}
    return {"imports/__init__.py": str(package), **copies}


def _runtime_used_by(sources: list[str]) -> dict[str, str]:
    runtime = resources.files("shardwright.backends.runtime")
    files = {"runtime/__init__.py": runtime.joinpath("__init__.py").read_text("utf-8")}
    while sources:
        for module, names in _RUNTIME_IMPORT.findall(sources.pop()):
            for name in [module] if module else names.replace(",", " ").split():
                if (path := f"runtime/{name}.py") not in files:
                    files[path] = runtime.joinpath(f"{name}.py").read_text("utf-8")
                    sources.append(files[path])
    return dict(sorted(files.items()))
