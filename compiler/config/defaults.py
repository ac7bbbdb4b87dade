"""Has Hydra expand `defaults:` lists and group choices into the files to merge, in order.

Hydra's own merge forgets which file wrote a value. Errors and relative paths both need
that, so we stop after this first half of `hydra.compose` and merge nodes instead.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from shardwright.compiler.config.keys import KEY_TYPES, either
from shardwright.compiler.config.nodes import Node, Source, absolute, shown
from shardwright.compiler.config.overrides import Override
from shardwright.compiler.config.search_path import (
    ACTIVE,
    SUFFIXES,
    Document,
    DocumentSource,
    SearchPath,
)
from shardwright.ir.diagnostics import UserError, nearest

DEFAULT_GROUPS = {"model": None, "optimizer": "adamw", "parallel": "single", "cluster": "local"}
"""What each shipped group is when neither a file nor the command line chooses."""

_ROOT = "_shardwright_"
_PRIMARY = "_config_"
_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, ValueError, AssertionError, RecursionError)


def expand_defaults(
    primary: Document, search: SearchPath, choices: Sequence[Override]
) -> list[Node]:
    """The settings of every file that `primary` and `choices` bring in; later ones win."""
    search.documents[_PRIMARY] = primary
    options = {choice.key: _option(choice, search) for choice in choices}
    with _hydra(search):
        # Hydra wants `override` or `+` according to whether a group is listed already.
        # Users should not have to know, so first read the files to see what they list.
        if primary.defaults:
            with suppress(*_HYDRA_ERRORS):
                _compute([_PRIMARY], [])
        listed = {group for group, _ in _entries(search)}
        for choice in choices:
            if choice.prefix == "~" and choice.key not in listed:
                raise UserError(f"no `defaults` list has `{choice.key}`", at=choice.at)
        implied = {
            group: option
            for group, option in DEFAULT_GROUPS.items()
            if group not in listed and (group not in options or f"override {group}" in listed)
        }
        appended = {key: options[key] for key in options if key not in {*listed, *implied}}
        root = [*_as_list(implied), _PRIMARY, *_as_list(appended)]
        try:
            results = _compute(root, [f"{key}={_quoted(options[key])}" for key in options])
        except _HYDRA_ERRORS as error:
            raise _explain(error, search, choices) from None

    sources: dict[str, Source] = {f"{group}/{name}": "default" for group, name in implied.items()}
    sources |= {f"{group}/{name}": "command line" for group, name in options.items()}
    return [
        document.settings.credited_to(sources.get(result.config_path, "file")).nested(
            result.package
        )
        for result in results
        if (document := search.documents.get(result.config_path))
    ]


@contextmanager
def _hydra(search: SearchPath) -> Iterator[None]:
    """A Hydra of our own, also where the caller is itself a Hydra application."""
    Plugins.instance().register(DocumentSource)
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    token = ACTIVE.set(search)
    try:
        # This folder holds hydra/config.yaml. Plain `initialize` would find it too, but only by
        # searching every loaded module for its caller, which takes longer than all the rest.
        with hydra.initialize_config_dir(str(Path(__file__).parent), "compile", version_base="1.3"):
            yield
    finally:
        ACTIVE.reset(token)
        GlobalHydra.instance().hydra = callers


def _compute(defaults: list[Any], overrides: list[str]) -> list[Any]:
    root = {
        "defaults": [*defaults, "_self_"],
        "hydra": {"searchpath": [f"{DocumentSource.scheme()}://"]},
    }
    ConfigStore.instance().store(name=_ROOT, node=root)
    loader = GlobalHydra.instance().config_loader()
    return loader.compute_defaults_list(_ROOT, overrides, RunMode.RUN).defaults


def _as_list(options: dict[str, Any]) -> list[dict[str, Any]]:
    return [{group: option} for group, option in options.items()]


def _quoted(option: str | list[str]) -> str:
    return f"[{','.join(map(_quoted, option))}]" if isinstance(option, list) else f"'{option}'"


def _entries(search: SearchPath) -> Iterator[tuple[str, Node]]:
    """Each entry of the `defaults:` lists read so far: its group, or "", and its value."""
    for document in search.documents.values():
        for _, entry in document.defaults.children() if document.defaults else ():
            if entry.is_mapping:
                for group, option in entry.children():
                    yield re.sub(r"optional |(?<![^ ])/", "", str(group)), option
            else:
                yield "", entry


def _option(choice: Override, search: SearchPath) -> str | list[str]:
    """Hydra's name for what `choice` picks. A file outside the search path is given one."""
    group, option = choice.key.partition("@")[0], choice.value
    if choice.prefix == "~":
        return []
    if isinstance(option, list):
        return [str(_option(dataclasses.replace(choice, value=str(o)), search)) for o in option]
    if option.endswith(SUFFIXES):
        path = absolute(option, choice.folder)
        if path.is_file():
            name = f"_file{len(search.documents)}_"
            search.documents[f"{group}/{name}"] = Document.read(path)
            return name
        if "/" in option or not search.find(f"{group}/{option}"):
            raise UserError(f"{shown(path)} does not exist", at=choice.at)
    if not search.find(f"{group}/{option}"):
        raise UserError(
            f"the group `{group}` has no option `{option}`",
            at=choice.at,
            note=_available(group, search),
            help=_suggest_option(group, option, search),
        )
    return str(option)


def _available(group: str, search: SearchPath) -> str | None:
    options = search.options(group)
    return f"choose from {either(options)}" if options else None


def _suggest_option(group: str, option: str, search: SearchPath) -> str:
    if match := nearest(option, search.options(group)):
        return f"did you mean `{group}={match}`?"
    first_key = next((key for key in KEY_TYPES if key.startswith(f"{group}.")), None)
    example = f", or set one key, as in `{first_key}=...`" if first_key else ""
    return f"name a file, as in `{group}=./mine.yaml`{example}"


def _explain(error: Exception, search: SearchPath, choices: Sequence[Override]) -> UserError:
    if isinstance(error, MissingConfigException):
        missing = str(error.missing_cfg_file)
        group, _, option = missing.rpartition("/")
        places = [node.origin.at for _, node in _entries(search) if option in str(node.plain())]
        match = nearest(option, search.options(group))
        return UserError(
            f"cannot find `{missing}`, which `defaults` names",
            at=places[0] if places else None,
            note=_available(group, search) if group else None,
            help=f"did you mean `{match}`?" if match else f"put {missing}.yaml beside the config",
        )
    lists = [document.defaults for document in search.documents.values() if document.defaults]
    at = list(dict.fromkeys(node.origin.at for node in lists if node.origin.at))
    at = at or [choice.at for choice in choices]
    if isinstance(error, RecursionError) or "RecursionError" in str(error):
        return UserError("the `defaults` lists form a cycle", at=at, help="remove one entry")
    reason = re.sub(rf"In '?{_PRIMARY}'?: | in '{_PRIMARY}'", "", str(error)).strip()
    return UserError("the `defaults` list is not valid", at=at, note=reason)
