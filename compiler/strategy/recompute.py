"""What is recomputed, in full or selectively."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.dsl.patterns import ModuleTree, Pattern, names_everything
from shardwright.compiler.dsl.statements import Recompute, Setting, Statements
from shardwright.compiler.strategy.settings import Places, Settings, agreed, matches

_KEY = "memory.recompute"
_LISTED = "a list of modules"

Modules = tuple[str, ...] | Literal["full"]


@dataclass(frozen=True)
class Recomputed:
    fully: Modules
    selectively: Modules
    places: Places


def recompute_settings(files: Sequence[Statements], loaded: LoadedConfig) -> Iterator[Setting]:
    """The value that each statement gives to `memory.recompute`, unless it only adds to one."""
    configured = loaded.config.memory.recompute
    if configured == "auto":
        return
    statements = [statement for file in files for statement in file.recompute]
    modes = [configured] if loaded.source(_KEY) == "file" else []
    is_selective = "selective" in (*modes, *map(_mode, statements))
    for statement in statements:
        adds = is_selective and _mode(statement) == _LISTED and not statement.is_selective
        if not adds:
            yield Setting(_KEY, _mode(statement), statement.at)


def resolve_recompute(
    files: Sequence[Statements], settings: Settings, tree: ModuleTree
) -> Recomputed:
    mode = settings[_KEY]
    if settings.contradicts_statement(_KEY):
        files = []

    def modules(selective: bool) -> tuple[Modules, Places]:
        lists = [_patterns(file, selective) for file in files]
        patterns = [pattern for each in lists for pattern in each]
        if mode == ("selective" if selective else "full") or names_everything(patterns):
            return "full", {}
        if mode == "auto":  # Each file gives a floor, so they cannot disagree.
            places = matches(patterns, tree)
        else:
            places = agreed(lists, tree, "what to recompute" + " selectively" * selective)
        return tuple(tree.in_order(places)), places

    fully, full_places = modules(selective=False)
    if fully == "full":
        return Recomputed("full", (), {})
    selectively, selective_places = modules(selective=True)
    return Recomputed(fully, selectively, selective_places | full_places)


def _mode(statement: Recompute) -> str:
    if not names_everything(statement.patterns):
        return _LISTED
    return "selective" if statement.is_selective else "full"


def _patterns(file: Statements, selective: bool) -> list[Pattern]:
    statements = (each for each in file.recompute if each.is_selective == selective)
    return [pattern for statement in statements for pattern in statement.patterns]
