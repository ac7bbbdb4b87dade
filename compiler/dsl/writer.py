"""A settled `Strategy` as the statements that ask for it."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict

from torch import nn

from shardwright.compiler.dsl.patterns import EVERYTHING, ModuleTree, quote_path
from shardwright.ir.strategy import DEFAULT_CHUNKS, SplitKind, Strategy

_SPLIT_STATEMENTS: dict[SplitKind, str] = {
    "column": "split {} by column over tp",
    "row": "split {} by row over tp",
    "none": "replicate {}",
}


def format_strategy(
    strategy: Strategy, module: nn.Module, *, standalone: bool = False, tuning: Iterable[str] = ()
) -> str:
    """A strategy block that resolves to `strategy` again, for the same model and config."""
    tree = ModuleTree(module)
    lines = [
        *(["standalone"] if standalone else []),
        *tuning,
        "mesh " + ", ".join(f"{axis}={size}" for axis, size in strategy.mesh.sizes),
        *_tensor(strategy, tree),
        *_pipeline(strategy, tree),
        *_zero(strategy, tree),
        *_recompute(strategy, tree),
        *_updates(strategy, tree),
    ]
    if strategy.loss_chunk is not None:
        lines.append(f"chunk loss by {strategy.loss_chunk}")
    tiers = asdict(strategy.offload)
    lines += [f"offload {what} to {tier}" for what, tier in tiers.items() if tier != "none"]
    lines.append(f"attention {strategy.attention}")
    return "strategy {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _tensor(strategy: Strategy, tree: ModuleTree) -> Iterator[str]:
    for kind, statement in _SPLIT_STATEMENTS.items():
        paths = [path for path, split in strategy.splits.items() if split == kind]
        yield from map(statement.format, tree.compress(paths))
    if strategy.sequence:
        yield "sequence parallel"


def _pipeline(strategy: Strategy, tree: ModuleTree) -> Iterator[str]:
    if strategy.cuts:
        # Cuts are in the order of execution, which a pattern's matches need not be.
        patterns = tree.compress(strategy.cuts)
        if len(patterns) > 1 or tree.in_order(strategy.cuts) != list(strategy.cuts):
            patterns = list(map(quote_path, strategy.cuts))
        yield "cut before " + ", ".join(patterns)
    chunks = f" chunks {strategy.chunks}" if strategy.schedule in DEFAULT_CHUNKS else ""
    yield f"schedule {strategy.schedule}{chunks}"


def _zero(strategy: Strategy, tree: ModuleTree) -> Iterator[str]:
    within = f" within {strategy.zero_group}" if strategy.zero_group else ""
    yield f"shard {EVERYTHING} over dp zero {strategy.zero}{within}"
    for stage in sorted(set(strategy.zero_stages.values())):
        paths = [path for path, own in strategy.zero_stages.items() if own == stage]
        yield from (f"shard {pattern} over dp zero {stage}" for pattern in tree.compress(paths))
    if strategy.keep_whole is not None:
        yield f"keep whole up to {strategy.keep_whole}"
    if strategy.prefetch != Strategy.prefetch:
        yield f"prefetch {strategy.prefetch}"


def _updates(strategy: Strategy, tree: ModuleTree) -> Iterator[str]:
    """A module whose own matrices differ was decided by the compiler, and will be again."""
    choices: dict[str, set[bool]] = {}
    for name, by_muon in strategy.muon.by_module.items() if strategy.muon else ():
        choices.setdefault(name.rpartition(".")[0], set()).add(by_muon)
    for rule in ("muon", "adamw"):
        paths = [path for path, made in choices.items() if path and made == {rule == "muon"}]
        yield from (f"update {pattern} with {rule}" for pattern in tree.compress(paths))


def _recompute(strategy: Strategy, tree: ModuleTree) -> Iterator[str]:
    if strategy.recompute == "full":
        yield f"recompute {EVERYTHING}"
        return
    yield from (f"recompute {pattern}" for pattern in tree.compress(strategy.recompute))
    patterns = [EVERYTHING] if strategy.selective == "full" else tree.compress(strategy.selective)
    yield from (f"recompute {pattern} selectively" for pattern in patterns)
