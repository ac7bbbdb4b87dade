"""A settled `Strategy` as the statements that ask for it."""

from torch import nn

from shardwright.compiler.dsl.patterns import EVERYTHING, ModuleTree, quote_path
from shardwright.ir.strategy import DEFAULT_CHUNKS, SplitKind, Strategy

_SPLIT_STATEMENTS: dict[SplitKind, str] = {
    "column": "split {} by column over tp",
    "row": "split {} by row over tp",
    "none": "replicate {}",
}


def format_strategy(strategy: Strategy, module: nn.Module) -> str:
    """A strategy block that resolves to `strategy` again, for the same model and batch."""
    tree, mesh = ModuleTree(module), strategy.mesh
    lines = ["mesh " + ", ".join(f"{axis}={size}" for axis, size in mesh.axes)]
    for kind, statement in _SPLIT_STATEMENTS.items():
        paths = [path for path, split in strategy.splits.items() if split == kind]
        lines += map(statement.format, tree.compress(paths))
    if strategy.sequence:
        lines.append("sequence parallel")
    if strategy.cuts:
        # Cuts are in the order of execution, which a pattern's matches need not be.
        patterns = tree.compress(strategy.cuts)
        if len(patterns) > 1 or tree.in_order(strategy.cuts) != list(strategy.cuts):
            patterns = list(map(quote_path, strategy.cuts))
        lines.append("cut before " + ", ".join(patterns))
    chunks = f" chunks {strategy.chunks}" if strategy.schedule in DEFAULT_CHUNKS else ""
    lines.append(f"schedule {strategy.schedule}{chunks}")
    lines.append(f"shard {EVERYTHING} over dp zero {strategy.zero}")
    recomputed = [EVERYTHING] if strategy.recompute == "full" else tree.compress(strategy.recompute)
    lines += [f"recompute {pattern}" for pattern in recomputed]
    lines.append(f"attention {strategy.attention}")
    return "strategy {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
