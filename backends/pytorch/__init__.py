"""The PyTorch emitter: a Program as source files that need nothing of Shardwright to run."""

import re
from importlib import resources

from shardwright.backends.pytorch.blocks import emit_blocks
from shardwright.backends.pytorch.stages import emit_stages
from shardwright.ir.program import Program

_RUNTIME_IMPORT = re.compile(r"^\s*from (?:runtime\.?|\.)(\w*) import ([\w, ]*)", re.MULTILINE)


def emit_source(program: Program) -> dict[str, str]:
    """Each Python file of the program, by its path."""
    train = resources.files(__name__).joinpath("train.py.template").read_text("utf-8")
    files = {"train.py": train, "blocks.py": emit_blocks(program.graph)}
    return files | _runtime_used_by(list(files.values())) | emit_stages(program)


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
