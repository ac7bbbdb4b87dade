"""The PyTorch emitter: a Program as source files that need nothing of Shardwright to run."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from importlib.util import resolve_name

from shardwright.backends.pytorch.blocks import emit_blocks
from shardwright.backends.pytorch.source import Lines, literal
from shardwright.backends.pytorch.stages import emit_stages
from shardwright.backends.pytorch.train import emit_train
from shardwright.ir.graph import Region
from shardwright.ir.program import Program

_FROM_IMPORT = re.compile(r"^\s*from ([\w.]+) import (?:\(([^)]*)\)|([\w, ]*))", re.MULTILINE)


def emit_source(
    program: Program,
    imports: Mapping[str, bytes] = {},
    compiled: bool = False,
    weight: Region | None = None,
) -> dict[str, str | bytes]:
    """Each Python file of the program, by its path. `imports` are the user's, by module name.

    With `compiled`, the blocks run through torch.compile. `weight` gives that of a micro-batch's
    loss, for a model that has its own.
    """
    files = {
        "train.py": emit_train(program, compiled, weighs=weight is not None),
        "blocks.py": emit_blocks(program.graph, bool(imports), compiled, weight),
    }
    stages = emit_stages(program)
    if evaluation := program.evaluation:
        stages["evaluation/blocks.py"] = emit_blocks(evaluation.graph, bool(imports), compiled)
        stages |= emit_stages(evaluation)
    runtime = _runtime_used_by([*files.values(), *stages.values()])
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
    files: dict[str, str] = {}
    wanted = [module for source in sources for module in _imports(source, "")]
    while wanted:
        if (found := _runtime_file(module := wanted.pop())) and found[0] not in files:
            path, files[path] = found
            package = path.rpartition("/")[0].replace("/", ".")
            wanted += [module.rpartition(".")[0], *_imports(files[path], package)]
    return dict(sorted(files.items()))


def _imports(source: str, package: str) -> Iterator[str]:
    """What each `from` statement may import: its module, or any of its names as a submodule."""
    for module, bracketed, plain in _FROM_IMPORT.findall(source):
        if module.split(".")[0] in ("", "runtime") and (package or module[0] != "."):
            module = resolve_name(module, package)
            yield module
            yield from (f"{module}.{name}" for name in re.findall(r"\w+", bracketed or plain))


@cache
def _runtime_file(module: str) -> tuple[str, str] | None:
    """A module's path in the program, and its source."""
    stem = module.replace(".", "/")
    for path in (f"{stem}.py", f"{stem}/__init__.py") if module else ():
        if (file := resources.files("shardwright.backends").joinpath(path)).is_file():
            return path, file.read_text("utf-8")
    return None
