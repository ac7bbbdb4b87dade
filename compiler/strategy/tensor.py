"""What is split over the tp axis."""

from collections.abc import Sequence

from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.dsl.statements import Statements
from shardwright.compiler.strategy.settings import Settings, missing_axis
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.strategy import SplitKind

_SPLIT_WORDS = {"column": "split by column", "row": "split by row", "none": "replicated"}


def resolve_splits(
    files: Sequence[Statements], settings: Settings, tree: ModuleTree
) -> dict[str, tuple[SplitKind, Location]]:
    if settings.is_switched_off("parallel.tp"):
        return {}
    splits: dict[str, tuple[SplitKind, Location]] = {}
    for kind, pattern in (each for file in files for each in file.splits):
        paths = tree.match(pattern)
        if settings["parallel.tp"] == 1:
            raise missing_axis("tp", "split layers over", pattern)
        for path in tree.parameter_owners(paths) if kind == "none" else paths:
            earlier, at = splits.setdefault(path, (kind, pattern.at))
            if earlier != kind:
                raise UserError(
                    f"`{path}` is both {_SPLIT_WORDS[earlier]} and {_SPLIT_WORDS[kind]}",
                    at=[at, pattern.at],
                    help="narrow one of the patterns",
                )
    return splits


def resolve_sequence(settings: Settings) -> bool:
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
