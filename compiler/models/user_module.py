"""The user's own `nn.Module`, imported from the config's folder."""

import importlib
import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra.utils
from torch import nn

from shardwright.backends.runtime.kinds import is_whole_float
from shardwright.compiler.models.recorder import record_construction
from shardwright.compiler.models.source import Constructed
from shardwright.ir.diagnostics import Location, UserError, nearest

_KEY = "model.module"
_LIBRARIES = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]


def construct_user_module(settings: Mapping[str, Any], folder: Path) -> Constructed:
    target = settings.get("_target_")
    if not isinstance(target, str):
        raise UserError(
            "`model.module` has no `_target_`",
            key=_KEY,
            help="name the class as in `module: {_target_: nets.Net}`",
        )
    imports = FolderImports(folder.resolve())
    with imports:
        # Imported before recording starts, so that tensors at a file's top level are real.
        for each in targets_in(settings):
            try:
                _check_name(each)
                hydra.utils.get_object(each)
            except UserError:
                raise
            except Exception as error:
                searched = f"modules are looked for in {folder}, then among installed packages"
                raise _blame(error, f"cannot import `{each}`", searched) from error
        settings = _with_whole_numbers(settings, hydra.utils.get_object(target))
        try:
            with record_construction() as tape:
                module = hydra.utils.instantiate({"_convert_": "all", **_literal(settings)})
        except Exception as error:
            raise _blame(error, f"cannot construct `{target}`") from error
    if not isinstance(module, nn.Module):
        message = f"`{target}` gives a `{type(module).__name__}`, not an `nn.Module`"
        raise UserError(message, key=_KEY)
    _use_plain_layers(module)

    def forward(*args: Any, **kwargs: Any) -> object:
        with imports:
            return module(*args, **kwargs)

    return Constructed(name=target, module=module, tape=tape, forward=forward)


def _with_whole_numbers(settings: Mapping[str, Any], constructor: Any) -> dict[str, Any]:
    """`1e3` is an integer for an argument whose annotation or default says that it is one."""
    try:
        parameters = inspect.signature(constructor).parameters.values()
    except (TypeError, ValueError):
        return dict(settings)
    whole = {
        each.name
        for each in parameters
        if each.annotation in (int, "int")
        or (each.annotation is each.empty and type(each.default) is int)
    }
    return {
        name: int(value) if name in whole and is_whole_float(value) else value
        for name, value in settings.items()
    }


def _literal(value: Any) -> Any:
    """Hides `${` from Hydra, which would resolve it once more, whether it is escaped or not."""
    if isinstance(value, Mapping):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    if isinstance(value, str) and "${" in value:
        return {"_target_": "builtins.str", "_args_": [value.encode(), "utf-8"]}
    return value


def _check_name(target: str) -> None:
    """For a name that its module lacks, Hydra logs a line and blames a package."""
    home, _, name = target.rpartition(".")
    if not home or "." in home:
        return
    names = dir(importlib.import_module(home))
    if name not in names:
        match = nearest(name, names)
        raise UserError(
            f"there is no `{name}` in `{home}`",
            key=f"{_KEY}._target_",
            help=f"did you mean `{home}.{match}`?" if match else "name a class or a function in it",
        )


def _use_plain_layers(module: nn.Module) -> None:
    """`from_pretrained` may swap in kernels for one device, and those cannot be traced."""
    if transformers := sys.modules.get("transformers.modeling_utils"):
        for each in module.modules():
            if isinstance(each, transformers.PreTrainedModel) and each.use_kernels:
                each.use_kernels = False


class FolderImports:
    """While entered, imports find a folder's modules first; outside, nothing sees them.

    Two configs in one process may each have a `nets.py`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.modules: dict[str, ModuleType] = {}

    def __enter__(self) -> None:
        self._hidden = _take_modules({name for name in _top_level() if self._is_namesake(name)})
        self._loaded = _top_level()
        sys.modules.update(self.modules)
        sys.path.insert(0, str(self.folder))
        importlib.invalidate_caches()
        # Cached bytecode would litter the folder, and misses an edit made in the same second.
        self._no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True

    def __exit__(self, *exception: object) -> None:
        new = _top_level() - self._loaded
        self.modules = _take_modules({name for name in new if self.folder in _homes(name)})
        sys.modules.update(self._hidden)
        sys.path.remove(str(self.folder))
        sys.dont_write_bytecode = self._no_bytecode

    def _is_namesake(self, name: str) -> bool:
        """Whether a loaded module comes from another folder of the user's, and is here too."""
        here = self.folder / name
        if not (here.with_name(f"{name}.py").is_file() or (here / "__init__.py").is_file()):
            return False
        homes = _homes(name)
        return self.folder not in homes and any(_is_users(str(home)) for home in homes)


def _top_level() -> set[str]:
    return {name for name in sys.modules if name.isidentifier() and name != "__main__"}


def _homes(name: str) -> list[Path]:
    """The folders that a loaded top-level module or package was found in."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    places = attributes.get("__path__") or [attributes.get("__file__")]
    return [Path(place).parent.resolve() for place in places if place]


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def targets_in(settings: object) -> Iterator[str]:
    if isinstance(settings, Mapping):
        if isinstance(settings.get("_target_"), str):
            yield settings["_target_"]
        settings = list(settings.values())
    if isinstance(settings, list):
        for value in settings:
            yield from targets_in(value)


def _blame(error: BaseException, what: str, hint: str | None = None) -> UserError:
    """Points at the last line of the user's code that ran, beneath Hydra's own exceptions."""
    while (place := _users_line(error)) is None and error.__cause__:
        error = error.__cause__
    cause = error.msg if isinstance(error, SyntaxError) else error
    message = f"{what}: {type(error).__name__}: {cause}"
    return UserError(message, at=place, key=_KEY, note=None if place else hint)


def _users_line(error: BaseException) -> Location | None:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    for file, line in reversed(places):
        if line and _is_users(file):
            linecache.checkcache(file)
            return Location(file, line, linecache.getline(file, line))
    return None


def _is_users(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    is_library = is_installed or any(map(Path(path).is_relative_to, _LIBRARIES))
    return not is_library and Path(path).exists()
