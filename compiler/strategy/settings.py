"""Who wins: the command line does, and files must agree with each other."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.config.keys import spell, value_of
from shardwright.compiler.dsl.patterns import ModuleTree, Pattern
from shardwright.compiler.dsl.statements import Setting
from shardwright.ir.diagnostics import Location, UserError

At = TypeVar("At", Location, Location | None)
Places = dict[str, Location]
"""Module paths, each with the pattern that named it."""


class Settings:
    """The config's keys, with the statements that set the same things merged in."""

    def __init__(self, loaded: LoadedConfig, stated: Iterable[Setting]) -> None:
        self.loaded = loaded
        self._stated: dict[str, Setting] = {}
        for setting in stated:
            earlier = self._stated.setdefault(setting.key, setting)
            if self.is_overridden(setting.key):
                continue
            _check_agreement(earlier, setting)
            configured = self._configured(setting.key)
            # A null leaves the choice open, so it contradicts nothing.
            if loaded.source(setting.key) == "file" and configured.value is not None:
                _check_agreement(configured, setting)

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

    def drop_statement(self, key: str) -> None:
        self._stated.pop(key, None)

    def error(self, message: str, *keys: str, note: str | None = None, help: str) -> UserError:
        """An error about the first of `keys`, shown wherever any of them is set."""
        return UserError(message, at=self.places(*keys), key=keys[0], note=note, help=help)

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


def matches(patterns: Iterable[Pattern], tree: ModuleTree) -> Places:
    return {path: pattern.at for pattern in patterns for path in tree.match(pattern)}


def agreed(lists: Sequence[Sequence[Pattern]], tree: ModuleTree, question: str) -> Places:
    """The modules that the files list. A file's statements add up, but two files must agree."""
    return agreed_names([matches(patterns, tree) for patterns in lists if patterns], question)


def agreed_names(files: Iterable[Mapping[str, At]], question: str) -> dict[str, At]:
    """The same for names that are already matched, each with the place that names it."""
    first, *others = [named for named in files if named] or [{}]
    for other in others:
        for name in (n for n in {**first, **other} if (n in first) != (n in other)):
            places = (each.get(name) or next(iter(each.values())) for each in (first, other))
            raise UserError(
                f"two files disagree on {question}",
                at=[place for place in places if place],
                note=f"only one of them names `{name}`",
                help="say it in one file",
            )
    return dict(first)


def missing_axis(axis: str, purpose: str, pattern: Pattern) -> UserError:
    return UserError(
        f"there is no {axis} axis to {purpose}",
        at=pattern.at,
        note=f"`parallel.{axis}` is 1",
        help=f"add `mesh {axis}=2` to the strategy, or remove this statement",
    )
