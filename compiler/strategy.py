"""Merges the config's keys and the strategy files into one `Strategy`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config import Config, LoadedConfig
from shardwright.compiler.config.keys import spell, value_of
from shardwright.compiler.config.support import refuse_unsupported
from shardwright.compiler.dsl.patterns import EVERYTHING, ModuleTree, Pattern
from shardwright.compiler.dsl.statements import (
    LISTED_MODULES,
    Setting,
    Statements,
    read_statements,
)
from shardwright.compiler.dsl.syntax import find_model, parse_file
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.strategy import DEFAULT_CHUNKS, Mesh, SplitKind, Strategy

Places = dict[str, Location]
"""Module paths, each with the pattern that named it."""

_SPLIT_WORDS = {"column": "split by column", "row": "split by row", "none": "replicated"}


def resolve_strategy(loaded: LoadedConfig, module: nn.Module) -> Strategy:
    """All that the user asked for. The command line wins; files must agree with each other."""
    files = _read_files(loaded.config)
    settings, tree = _Settings(loaded, files), ModuleTree(module)
    mesh = _mesh(settings)
    if not settings.is_overridden("parallel.zero"):
        for patterns in (each for file in files for each in file.shards):
            _check_whole_model(patterns, tree)
    splits = _splits(files, settings, tree)
    chunks = _chunks(settings)
    cuts = _cuts(files, settings, tree, chunks)
    recompute: Places = {}
    if settings["memory.recompute"] == LISTED_MODULES:
        recompute = _agreed([file.recompute for file in files], tree, "what to recompute")
    places = {
        "split": {path: at for path, (_, at) in splits.items()},
        "cut": cuts,
        "recompute": recompute,
    }
    return Strategy(
        mesh=mesh,
        zero=settings["parallel.zero"],
        schedule=settings["parallel.schedule"],
        chunks=chunks,
        micro_batches=_micro_batches(settings, mesh),
        sequence=_sequence(settings),
        attention=settings["backend.attention"],
        splits={path: kind for path, (kind, _) in splits.items()},
        cuts=tuple(cuts) if cuts or mesh.size("pp") * chunks == 1 else None,
        recompute="full"
        if settings["memory.recompute"] == "full"
        else tuple(tree.in_order(recompute)),
        origins={(what, path): at for what in places for path, at in places[what].items()},
    )


def _read_files(config: Config) -> list[Statements]:
    paths = {}
    if config.model.spec:
        paths[find_model(config.model.spec)] = "model.spec"
    if config.strategy:
        paths[Path(config.strategy)] = "strategy"
    files = []
    for path, key in paths.items():
        if statements := read_statements(*parse_file(path, key)):
            files.append(statements)
        elif key == "strategy":
            raise UserError(
                f"{path.name} has no strategy block",
                key=key,
                help="put its statements inside `strategy { ... }`",
            )
    return files


class _Settings:
    """The config's keys, with the statements that set the same things merged in."""

    def __init__(self, loaded: LoadedConfig, files: Sequence[Statements]) -> None:
        self.loaded = loaded
        self._stated: dict[str, Setting] = {}
        for setting in (each for file in files for each in file.settings):
            earlier = self._stated.setdefault(setting.key, setting)
            if self.is_overridden(setting.key):
                continue
            _check_agreement(earlier, setting)
            if loaded.source(setting.key) == "file":
                _check_agreement(self._configured(setting.key), setting)
        if self.contradicts_statement("parallel.schedule") and not _allows_chunks(self):
            self._stated.pop("parallel.chunks", None)  # They were part of that statement.
        for key in self._stated:
            if self[key] != LISTED_MODULES:
                refuse_unsupported(key, self[key], self._setting(key).at)

    def __getitem__(self, key: str) -> Any:
        return self._setting(key).value

    def is_overridden(self, key: str) -> bool:
        return self.loaded.source(key) == "command line"

    def is_switched_off(self, axis_key: str) -> bool:
        return self.is_overridden(axis_key) and self[axis_key] == 1

    def is_stated(self, key: str) -> bool:
        return key in self._stated

    def is_set(self, key: str) -> bool:
        return self.is_stated(key) or self.loaded.source(key) != "default"

    def contradicts_statement(self, key: str) -> bool:
        return self.is_stated(key) and self._stated[key].value != self[key]

    def places(self, *keys: str) -> list[Location]:
        return [at for key in keys if (at := self._setting(key).at)]

    def _setting(self, key: str) -> Setting:
        if key in self._stated and not self.is_overridden(key):
            return self._stated[key]
        return self._configured(key)

    def _configured(self, key: str) -> Setting:
        return Setting(key, value_of(self.loaded.config, key), self.loaded.locate(key))


def _check_agreement(first: Setting, second: Setting) -> None:
    if first.value != second.value:
        raise UserError(
            f"`{first.key}` is set to {spell(first.value)} and to {spell(second.value)}",
            at=[each.at for each in (first, second) if each.at],
            help="remove one, or settle it on the command line, which wins over both",
        )


def _mesh(settings: _Settings) -> Mesh:
    sizes = {axis: settings[f"parallel.{axis}"] for axis in ("dp", "tp", "pp")}
    mesh, devices = Mesh.of(**sizes), settings["cluster.devices"]
    if devices is not None and mesh.world_size > devices:
        raise UserError(
            f"the layout needs {mesh.world_size} ranks, but `cluster.devices` is {devices}",
            at=settings.places("cluster.devices"),
            key="cluster.devices",
            note="ranks = " + " * ".join(f"{axis}={size}" for axis, size in sizes.items()),
            help=f"make one of these smaller, or set cluster.devices={mesh.world_size}",
        )
    return mesh


def _micro_batches(settings: _Settings, mesh: Mesh) -> int:
    batch, micro_batch = settings["train.global_batch"], settings["train.micro_batch"]
    if batch is None:
        return mesh.size("pp")
    unit = mesh.size("dp") * micro_batch
    if batch % unit:
        below = batch // unit * unit
        raise UserError(
            f"a global batch of {batch} does not divide among dp={mesh.size('dp')} ranks "
            f"in micro-batches of {micro_batch}",
            at=settings.places("train.global_batch"),
            key="train.global_batch",
            note=f"it must be a multiple of dp * micro_batch = {unit}",
            help="set train.global_batch to "
            + " or ".join(str(n) for n in (below, below + unit) if n),
        )
    return batch // unit


def _allows_chunks(settings: _Settings) -> bool:
    schedule, chunks = settings["parallel.schedule"], settings["parallel.chunks"]
    return bool(schedule == "interleaved" or chunks == DEFAULT_CHUNKS.get(schedule, 1))


def _chunks(settings: _Settings) -> int:
    key, schedule = "parallel.chunks", settings["parallel.schedule"]
    usual = DEFAULT_CHUNKS.get(schedule, 1)
    if not settings.is_set(key):
        return usual
    if not _allows_chunks(settings):
        raise UserError(
            f"the schedule `{schedule}` puts {counted(usual, 'chunk')} on each stage, "
            f"not {settings[key]}",
            at=settings.places(key, "parallel.schedule"),
            key=key,
            help="leave `chunks` out, or use the schedule `interleaved`, which takes any number",
        )
    return int(settings[key])


def _sequence(settings: _Settings) -> bool:
    key = "parallel.sequence"
    if not settings[key] or settings.is_switched_off("parallel.tp"):
        return False
    if settings["parallel.tp"] == 1:
        raise UserError(
            "there is no tp axis to split the sequence over",
            at=settings.places(key),
            key=key,
            note="`parallel.tp` is 1",
            help="set parallel.tp=2, or leave sequence parallelism out",
        )
    return True


def _check_whole_model(patterns: Sequence[Pattern], tree: ModuleTree) -> None:
    modules = [tree.modules[path] for pattern in patterns for path in tree.match(pattern)]
    if any(pattern.text == EVERYTHING for pattern in patterns):
        return
    covered = {id(parameter) for module in modules for parameter in module.parameters()}
    for name, parameter in tree.modules[""].named_parameters():
        if id(parameter) not in covered:
            raise UserError(
                "sharding a part of the model is not supported yet",
                at=patterns[0].at,
                note=f"this leaves out `{name}`",
                help=f"write `shard {EVERYTHING}`",
            )


def _splits(
    files: Sequence[Statements], settings: _Settings, tree: ModuleTree
) -> dict[str, tuple[SplitKind, Location]]:
    if settings.is_switched_off("parallel.tp"):
        return {}
    splits: dict[str, tuple[SplitKind, Location]] = {}
    for kind, pattern in (each for file in files for each in file.splits):
        paths = tree.match(pattern)
        if settings["parallel.tp"] == 1:
            raise _missing_axis("tp", "split layers over", pattern)
        for path in tree.parameter_owners(paths) if kind == "none" else paths:
            earlier, at = splits.setdefault(path, (kind, pattern.at))
            if earlier != kind:
                raise UserError(
                    f"`{path}` is both {_SPLIT_WORDS[earlier]} and {_SPLIT_WORDS[kind]}",
                    at=[at, pattern.at],
                    help="narrow one of the patterns",
                )
    return splits


def _cuts(
    files: Sequence[Statements], settings: _Settings, tree: ModuleTree, chunks: int
) -> Places:
    keys = ("parallel.pp", "parallel.chunks")
    patterns = [pattern for file in files for pattern in file.cuts]
    if (
        not patterns
        or settings.is_switched_off(keys[0])
        or any(map(settings.contradicts_statement, keys))
    ):
        return {}
    cuts = _agreed([file.cuts for file in files], tree, "where to cut")
    stages = settings["parallel.pp"]
    if len(cuts) == stages * chunks - 1:
        return cuts
    if stages * chunks == 1:
        raise _missing_axis("pp", "cut the model for", patterns[0])
    if settings.is_overridden("parallel.schedule") and (len(cuts) + 1) % stages == 0:
        return {}  # the cuts are for a schedule with another number of chunks
    if any(settings.is_overridden(key) and not settings.is_stated(key) for key in keys):
        return {}  # the cuts imply another pipeline than the command line's, which wins
    pipeline = f"pp={stages}" + (f" with {chunks} chunks" if chunks > 1 else "")
    raise UserError(
        f"{pipeline} needs {counted(stages * chunks - 1, 'cut')}, but the strategy has {len(cuts)}",
        at=[*settings.places(*keys), patterns[-1].at],
        help="name one module for each cut, or leave `cut` out to have the stages balanced",
    )


def _agreed(lists: Sequence[Sequence[Pattern]], tree: ModuleTree, question: str) -> Places:
    """The modules that the files list. A file's statements add up, but two files must agree."""
    first, *others = (
        {path: pattern.at for pattern in patterns for path in tree.match(pattern)}
        for patterns in lists
        if patterns
    )
    for other in others:
        if difference := tree.in_order(first.keys() ^ other.keys()):
            path = difference[0]
            raise UserError(
                f"the model's file and the strategy file disagree on {question}",
                at=[places.get(path) or next(iter(places.values())) for places in (first, other)],
                note=f"only one of them names `{path}`",
                help="say it in one file",
            )
    return first


def _missing_axis(axis: str, purpose: str, pattern: Pattern) -> UserError:
    return UserError(
        f"there is no {axis} axis to {purpose}",
        at=pattern.at,
        note=f"`parallel.{axis}` is 1",
        help=f"add `mesh {axis}=2` to the strategy, or remove this statement",
    )
