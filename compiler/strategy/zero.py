"""ZeRO's stage for the model and for its parts, and the settings that depend on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.compiler.config.keys import either
from shardwright.compiler.dsl.patterns import EVERYTHING, ModuleTree, names_everything
from shardwright.compiler.dsl.statements import Shard, Statements
from shardwright.compiler.strategy.settings import Settings, matches
from shardwright.ir.diagnostics import Location, UserError

_STAGE = "parallel.zero"

_Stages = dict[str, tuple[int, Location]]
"""Module paths, each with its stage and the pattern that gave it."""


@dataclass(frozen=True)
class Zero:
    stage: int
    stages: dict[str, int]
    group: int | None
    keep_whole: int | None


def sort_shards(files: Sequence[Statements], tree: ModuleTree) -> tuple[list[Shard], list[Shard]]:
    """The statements about the whole model, and those about parts of it."""
    whole: list[Shard] = []
    partial: list[Shard] = []
    for file in files:
        # Beside `shard *`, other patterns are exceptions to it, however much they cover.
        has_star = any(names_everything(shard.patterns) for shard in file.shards)
        for shard in file.shards:
            covers = _covers_model(shard, tree)
            is_whole = names_everything(shard.patterns) if has_star else covers
            (whole if is_whole else partial).append(shard)
    return whole, partial


def resolve_zero(
    whole: Sequence[Shard], partial: Sequence[Shard], settings: Settings, tree: ModuleTree
) -> Zero:
    stages: dict[str, int] = {}
    if partial and not settings.contradicts_statement(_STAGE):
        for shard in partial:
            _check_part(shard, tree)
        _named_stages([*whole, *partial], tree)  # Patterns that cover the model can clash too.
        named = _with_tied_owners(_named_stages(partial, tree), tree)
        stages = {path: named[path][0] for path in tree.in_order(named)}
    highest = max([settings[_STAGE], *stages.values()])
    return Zero(settings[_STAGE], stages, _group(settings, highest), _keep_whole(settings, highest))


def _covers_model(shard: Shard, tree: ModuleTree) -> bool:
    modules = (tree.modules[path] for path in matches(shard.patterns, tree))
    covered = {id(parameter) for module in modules for parameter in module.parameters()}
    return all(id(parameter) in covered for parameter in tree.modules[""].parameters())


def _has_parameters(path: str, tree: ModuleTree) -> bool:
    return next(tree.modules[path].parameters(), None) is not None


def _check_part(shard: Shard, tree: ModuleTree) -> None:
    if shard.within:
        raise UserError(
            "`within` holds for the whole model, and cannot be given to a part",
            at=shard.within,
            help=f"move it to `shard {EVERYTHING} over dp zero N`, or set `parallel.zero_group`",
        )
    for pattern in shard.patterns:
        if not any(_has_parameters(path, tree) for path in tree.match(pattern)):
            raise UserError(
                f"`{pattern.text}` has no parameters to shard", at=pattern.at, help="leave it out"
            )


def _named_stages(shards: Sequence[Shard], tree: ModuleTree) -> _Stages:
    stages: _Stages = {}
    for shard in shards:
        if names_everything(shard.patterns):
            continue
        for path, at in matches(shard.patterns, tree).items():
            if not _has_parameters(path, tree):
                continue
            earlier, earlier_at = stages.setdefault(path, (shard.stage.value, at))
            if earlier != shard.stage.value:
                raise UserError(
                    f"`{path}` is given the ZeRO stages {earlier} and {shard.stage.value}",
                    at=[earlier_at, at],
                    help="narrow one of the patterns",
                )
    return stages


def _with_tied_owners(stages: _Stages, tree: ModuleTree) -> _Stages:
    """A program knows a tied parameter by its first name, so that name must lead to its stage."""
    names = defaultdict(list)
    for name, parameter in tree.modules[""].named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    for first, *others in names.values():
        given = {name: found for name in (first, *others) if (found := _deepest(name, stages))}
        if not given:
            continue
        (name, (stage, at)), *rest = given.items()
        for other, (other_stage, other_at) in rest:
            if other_stage != stage:
                raise UserError(
                    f"a tied parameter is given the ZeRO stages {stage} and {other_stage}",
                    at=[at, other_at],
                    note=f"`{name}` and `{other}` are the same parameter",
                    help="give them one stage, or name only one of them",
                )
        if name == first:
            continue
        if not (owner := first.rpartition(".")[0]):
            raise UserError(
                f"`{name}` cannot have a ZeRO stage of its own",
                at=at,
                note=f"it is tied to `{first}`, which is in no module but the model itself",
                help=f"give it its stage with `shard {EVERYTHING}`, and name the other modules",
            )
        # The owner's other parameters follow it, and they may be tied in turn.
        return _with_tied_owners({**stages, owner: (stage, at)}, tree)
    return stages


def _deepest(name: str, stages: _Stages) -> tuple[int, Location] | None:
    while name := name.rpartition(".")[0]:
        if name in stages:
            return stages[name]
    return None


def _group(settings: Settings, highest_stage: int) -> int | None:
    key = "parallel.zero_group"
    group, cp = settings[key], settings["parallel.cp"]
    dp = settings["parallel.dp"] * cp
    if group is None or (settings.is_switched_off("parallel.dp") and cp == 1):
        return None
    if highest_stage == 0:
        if settings.is_overridden(_STAGE):
            return None
        raise settings.error(
            f"`{key}` has no effect, as nothing is sharded",
            key,
            _STAGE,
            help=f"set `{_STAGE}` to 1, 2 or 3, or leave the group out",
        )
    if dp % group:
        divisors = [size for size in range(1, dp + 1) if dp % size == 0]
        ranks = "dp * cp" if cp > 1 else "dp"
        raise settings.error(
            f"{ranks}={dp} does not divide into ZeRO groups of {group}",
            key,
            "parallel.dp",
            help=f"make the group {either(divisors)}, or {ranks} a multiple of {group}",
        )
    return None if group == dp else group


def _keep_whole(settings: Settings, highest_stage: int) -> int | None:
    key = "parallel.keep_whole"
    if settings[key] is None or highest_stage >= 2:
        return settings[key]
    if settings.is_overridden(_STAGE) and not settings.is_overridden(key):
        return None
    raise settings.error(
        f"`{key}` has no effect below ZeRO stage 2",
        key,
        _STAGE,
        note="stages 0 and 1 keep every parameter whole",
        help=f"set `{_STAGE}` to 2 or 3, or leave it out",
    )
