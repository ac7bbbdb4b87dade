"""From a config file and overrides to typed configs that know where each value came from."""

import dataclasses
import hashlib
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from shardwright.compiler.config.consistency import check_consistency, without_replaced_model
from shardwright.compiler.config.convert import to_config
from shardwright.compiler.config.defaults import expand_defaults
from shardwright.compiler.config.implied import (
    with_micro_batch,
    with_momentum,
    without_overruled,
    without_overruled_blanks,
)
from shardwright.compiler.config.interpolation import escape, interpolate
from shardwright.compiler.config.keys import KEY_TYPES, either, holds_path
from shardwright.compiler.config.nodes import Node, Origin, Source, absolute, shown
from shardwright.compiler.config.overrides import Override, apply, format_value, parse_runs
from shardwright.compiler.config.schema import Config
from shardwright.compiler.config.search_path import RECIPES, SUFFIXES, Document, SearchPath
from shardwright.ir.diagnostics import Location, UserError, nearest

_LONGEST_RUN_NAME = 120


@dataclass(frozen=True, kw_only=True)
class LoadedConfig:
    config: Config
    name: str
    """The file's name without its suffix."""
    folder: Path
    """The file's folder; the working directory for a recipe or a mapping."""
    _tree: Node = field(repr=False)
    _conf: str | None = field(repr=False)
    _overrides: Sequence[Override] = field(repr=False)
    with_overrides: Callable[[Sequence[str]], "LoadedConfig"] = field(repr=False, compare=False)
    """The config that the same command would give with these at its end."""

    def locate(self, key: str) -> Location | None:
        """Where the user set a dotted key, or None if they did not."""
        node = self._tree.find(key)
        return node.origin.at if node else None

    def source(self, key: str) -> Source:
        node = self._tree.find(key)
        return node.origin.source if node else "default"

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Gives a place to any `UserError` raised inside that names only a key."""
        try:
            yield
        except UserError as error:
            if error.key and not error.locations and (place := self.locate(error.key)):
                error.locations.append(place)
            raise

    def to_yaml(self, without: Iterable[str] = ()) -> str:
        """Every setting but `out` and `without`, as a file that loads to the same config."""
        omitted = {"out", *without}  # A program is the same wherever it is written.
        defaults = {key for key in KEY_TYPES if self.source(key) == "default"}
        if self.config.strategy or (self.config.model.spec or "").endswith(".sw"):
            # Written out, these defaults could contradict a strategy block.
            omitted |= {k for k in defaults if k.startswith(("parallel.", "memory.", "backend."))}
        # Left out, these follow the schedule, the tensor groups and the optimizer.
        omitted |= defaults & {"parallel.chunks", "cluster.devices_per_node", "optimizer.momentum"}
        if self.source("parallel.tp") == "command line" and self.config.parallel.tp == 1:
            omitted.add("parallel.sequence")  # In a file, it would be an error beside tp=1.
        return OmegaConf.to_yaml(escape(_omit(dataclasses.asdict(self.config), omitted)))

    @property
    def command(self) -> str:
        """A shell command that compiles this config again, from anywhere, once given an `out`."""

        def resolved(key: str) -> str:
            value = reduce(getitem, key.split("."), dataclasses.asdict(self.config))
            return f"{key}={format_value(escape(value))}"

        if self._conf is None:
            keys = [key for key in KEY_TYPES if (n := self._tree.find(key)) and n.is_set()]
            return shlex.join(["compile", *(resolved(key) for key in keys if key != "out")])
        words = ["compile", f"conf={self._conf}"]
        for override in self._overrides:
            if override.key == "out":
                continue
            if holds_path(override.key) and override.prefix != "~":
                words.append(resolved(override.key))
            elif "." not in override.key and (path := _chosen_file(override)):
                words.append(f"{override.key}={format_value(str(path))}")
            else:
                words.append(str(override))
        return shlex.join(words)


def load_configs(
    conf: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), *, multirun: bool = False
) -> list[LoadedConfig]:
    """One config for each run. `conf` is a file, a shipped recipe's name, or a file's content."""
    if isinstance(conf, Mapping):
        content = OmegaConf.to_container(conf) if OmegaConf.is_config(conf) else conf
        document = Document.of(Node.of(content, Origin("file", Path.cwd())))
        name, folder, spelled = "model", Path.cwd(), None
        search = SearchPath(folder)
    else:
        path = _find(str(conf).rstrip("\r"))
        document, name, search = Document.read(path), path.stem, SearchPath(path.parent)
        folder, spelled = (Path.cwd(), name) if path.parent == RECIPES else (path.parent, str(path))

    def load(run: Sequence[Override]) -> LoadedConfig:
        tree = _compose(document, SearchPath(search.folders[0]), run, name)
        config = with_momentum(with_micro_batch(to_config(tree), tree), tree)
        check_consistency(config, tree)
        return LoadedConfig(
            config=config,
            name=name,
            folder=folder,
            _tree=tree,
            _conf=spelled,
            _overrides=run,
            with_overrides=lambda more: load([*run, *parse_runs(more, search, multirun=False)[0]]),
        )

    return _with_separate_outputs(list(map(load, parse_runs(overrides, search, multirun=multirun))))


def _omit(section: Mapping[str, Any], keys: Container[str], prefix: str = "") -> dict[str, Any]:
    return {
        name: value if key in KEY_TYPES else _omit(value, keys, f"{key}.")
        for name, value in section.items()
        if (key := prefix + name) not in keys
    }


def _find(conf: str) -> Path:
    path = absolute(conf, Path.cwd())
    if path.exists() and not path.is_dir():
        return path
    recipes = {recipe.stem: recipe for recipe in sorted(RECIPES.glob("*.yaml"))}
    if conf in recipes:
        return recipes[conf]
    beside = [file.name for file in path.parent.glob("*") if file.suffix in SUFFIXES]
    match = nearest(path.name, beside)
    match = shown(path.parent / match) if match else nearest(conf, recipes)
    raise UserError(
        f"there is no config file or recipe called `{conf}`",
        at=Location("command line", text=f"conf={conf}"),
        help=f"did you mean `{match}`?" if match else f"name a YAML file or {either(recipes)}",
    )


def _compose(document: Document, search: SearchPath, run: Sequence[Override], name: str) -> Node:
    """The schema's defaults, then the files in Hydra's order, then the command line."""
    schema = dataclasses.asdict(Config(out=str(Path.cwd() / "build" / name)))
    tree = defaults = Node.of(escape(schema), Origin("default", Path.cwd()))
    choices = [override for override in run if override.chooses_group(search)]
    for layer in expand_defaults(document, search, choices):
        tree = without_replaced_model(tree, tree.merged(layer), defaults)
    from_files = tree
    for override in run:
        if override not in choices:
            tree = apply(override, tree, defaults)
    tree = without_replaced_model(from_files, tree, defaults)
    tree = interpolate(without_overruled_blanks(tree, defaults))
    return without_overruled(tree, defaults)


def _chosen_file(override: Override) -> Path | None:
    if not (isinstance(override.value, str) and override.value.endswith(SUFFIXES)):
        return None
    path = absolute(override.value, override.folder)
    return path if path.is_file() else None


def _with_separate_outputs(runs: list[LoadedConfig]) -> list[LoadedConfig]:
    """Puts each run of a sweep in a folder under `out`, unless `out` tells them apart already."""
    if len({run.config.out for run in runs}) == len(runs):
        return runs
    separated = []
    for run in runs:
        swept = ",".join(f"{o.key}={o.text}" for o in run._overrides if o.swept)
        name = re.sub(r"[^\w.,=+-]+", "_", swept)[:_LONGEST_RUN_NAME]
        if name != swept:  # Different values may have become the same name.
            name += "-" + hashlib.sha256(swept.encode()).hexdigest()[:8]
        config = dataclasses.replace(run.config, out=str(Path(run.config.out) / name))
        separated.append(dataclasses.replace(run, config=config))
    return separated
