"""The matrices that the user gives to Muon, or keeps from it."""

from collections.abc import Container, Iterable, Sequence
from fnmatch import fnmatchcase

from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.dsl.patterns import ModuleTree
from shardwright.compiler.dsl.statements import Statements
from shardwright.compiler.trace.experts import stacked_biases
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.strategy import Muon
from shardwright.passes.muon import is_matrix

_GROUPS, _NAME = "optimizer.groups", "optimizer.name"


def resolve_muon(
    files: Sequence[Statements], loaded: LoadedConfig, tree: ModuleTree
) -> Muon | None:
    """Among statements, and among groups, the last that gives a matrix a rule wins."""
    optimizer = loaded.config.optimizer
    updates = [each for file in files for each in file.updates]
    groups = [
        (group, loaded.locate(f"{_GROUPS}.{index}.rule"))
        for index, group in enumerate(optimizer.groups)
        if group.rule
    ]
    if optimizer.name != "muon":
        is_overruled = loaded.source(_NAME) == "command line" != loaded.source(_GROUPS)
        places = [*(pattern.at for _, pattern in updates), *(at for _, at in groups)]
        if places and not is_overruled:
            raise UserError(
                f"a rule for some matrices has no effect with `{_NAME}={optimizer.name}`",
                at=places[0],
                key=_GROUPS,
                help=f"set `{_NAME}` to `muon`, or remove the rule",
            )
        return None

    vectors = frozenset(stacked_biases(tree.modules[""]))
    matrices = _matrices(tree, vectors) if updates or groups else {}
    by_module: dict[str, bool] = {}
    by_group: dict[str, bool] = {}
    for rule, pattern in updates:
        owners = set(tree.parameter_owners(tree.match(pattern)))
        named = (name for alias, name in matrices.items() if alias.rpartition(".")[0] in owners)
        by_module |= _given(rule, named, pattern.text, pattern.at)
    for group, at in groups:
        named = (name for alias, name in matrices.items() if fnmatchcase(alias, group.match))
        by_group |= _given(group.rule, named, group.match, at)
    return Muon(optimizer.ns_steps, by_module, by_group, vectors)


def _matrices(tree: ModuleTree, vectors: Container[str]) -> dict[str, str]:
    """From each name of a trained matrix to its first."""
    model = tree.modules[""]
    firsts = {parameter: name for name, parameter in model.named_parameters()}
    return {
        alias: firsts[parameter]
        for alias, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.requires_grad and is_matrix(parameter.shape) and alias not in vectors
    }


def _given(
    rule: str | None, names: Iterable[str], pattern: str, at: Location | None
) -> dict[str, bool]:
    if given := dict.fromkeys(names, rule == "muon"):
        return given
    raise UserError(
        f"`{pattern}` names no trained matrix",
        at=at,
        key=_GROUPS,
        note="a rule is for matrices and stacks of matrices; AdamW steps all else",
        help="widen the pattern, or remove the rule",
    )
