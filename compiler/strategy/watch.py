"""The modules that `debug.watch` names."""

from collections.abc import Collection, Sequence

from torch import nn

from shardwright.compiler.dsl.patterns import ModuleTree, Pattern
from shardwright.ir.diagnostics import Location, UserError

_KEY = "debug.watch"


def resolve_watch(patterns: Sequence[str], tree: ModuleTree) -> tuple[str, ...]:
    return tuple(tree.in_order(path for text in patterns for path in _match(text, tree)))


def check_watch(patterns: Sequence[str], model: nn.Module, measured: Collection[str]) -> None:
    """Refuse a pattern that would log nothing. `measured` are the modules that have a norm."""
    tree = ModuleTree(model)
    for text in patterns:
        if not any(path in measured for path in _match(text, tree)):
            raise UserError(
                f"there is nothing to watch in `{text}`",
                key=_KEY,
                note="it has no trained parameter, and no output that depends on the tokens and "
                "leads to the loss",
                help="name another module, or remove the pattern",
            )


def _match(text: str, tree: ModuleTree) -> list[str]:
    try:
        return tree.match(Pattern(text, Location(_KEY), statement="watch"))
    except UserError as error:
        raise UserError(error.message, key=_KEY, note=error.note, help=error.help) from None
