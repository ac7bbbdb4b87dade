"""The `lora` and `freeze` statements: merged with the config's keys, and written back."""

import glob
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from shardwright.backends.runtime.adapters import DOWN
from shardwright.compiler.config import LoadedConfig
from shardwright.compiler.config.schema.model import LoraConfig
from shardwright.compiler.dsl.patterns import ModuleTree, Pattern
from shardwright.compiler.dsl.statements import Statements
from shardwright.compiler.strategy.files import read_files
from shardwright.compiler.strategy.settings import Settings, agreed_names
from shardwright.compiler.tuning.adapters import adapter_names
from shardwright.compiler.tuning.selection import (
    FREEZE,
    TARGETS,
    Tuning,
    frozen_names,
    linear_paths,
    target_paths,
)
from shardwright.ir import paths
from shardwright.ir.diagnostics import Location, UserError

_Named = dict[str, Location | None]
"""Layers or parameters, each with the place that names it."""


def resolve_tuning(loaded: LoadedConfig, module: nn.Module) -> Tuning:
    """The command line wins; files must name the same layers and parameters."""
    files = read_files(loaded.config)
    lora, freeze = _resolve_lora(loaded, files, module), loaded.config.model.freeze
    if loaded.source(FREEZE) != "command line" and any(file.freeze for file in files):
        names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        targets = target_paths(module, lora.targets) if lora else ()
        names += [name for path in targets for name in adapter_names(path)]
        tree = _tree_of(names)
        stated = [_named(file.freeze, tree, names, "parameter") for file in files]
        given: _Named = dict.fromkeys(frozen_names(names, freeze), loaded.locate(FREEZE))
        exact = _agreed([given, *stated], "what to freeze")
        freeze = freeze or exact
    return Tuning(freeze, lora)


def _resolve_lora(
    loaded: LoadedConfig, files: Sequence[Statements], module: nn.Module
) -> LoraConfig | None:
    config, lora = loaded.config, loaded.config.model.lora
    is_switched_off = lora is None and loaded.source("model.lora") == "command line"
    if is_switched_off or not any(file.adapted for file in files):
        return lora
    lora = lora or LoraConfig()
    config = replace(config, model=replace(config.model, lora=lora))
    settings = Settings(replace(loaded, config=config), (s for file in files for s in file.lora))
    targets = lora.targets
    if loaded.source(TARGETS) != "command line":
        tree, linears = ModuleTree(module), linear_paths(module)
        stated = [_named(file.adapted, tree, linears, "linear layer") for file in files]
        layers = target_paths(module, targets) if targets is not None else ()
        given: _Named = dict.fromkeys(layers, loaded.locate(TARGETS))
        exact = _agreed([given, *stated], "what to adapt")
        targets = targets or exact
    numbers = {name: settings[f"model.lora.{name}"] for name in ("rank", "alpha", "dropout")}
    return LoraConfig(targets=targets, **numbers)


def _named(
    patterns: Iterable[Pattern], tree: ModuleTree, names: Collection[str], noun: str
) -> _Named:
    found: _Named = {}
    for pattern in patterns:
        matched = set(tree.match(pattern))
        inside = [name for name in names if not matched.isdisjoint(paths.prefixes(name))]
        if not inside:
            help = f"name a {noun}, or a module that holds some"
            raise UserError(f"there is no {noun} in `{pattern.text}`", at=pattern.at, help=help)
        found |= dict.fromkeys(inside, pattern.at)
    return found


def _agreed(sources: Iterable[_Named], question: str) -> list[str]:
    """What the sources name, as patterns of the config that match nothing else."""
    return [glob.escape(name) for name in sorted(agreed_names(sources, question))]


def format_tuning(tuning: Tuning, module: nn.Module) -> Iterator[str]:
    """The statements that ask for it. `module` has its adapters."""
    if lora := tuning.lora:
        numbers = f"rank {lora.rank} alpha {_number(lora.alpha)}"
        numbers += f" dropout {_number(lora.dropout)}" if lora.dropout else ""
        yield from (f"lora {pattern} {numbers}" for pattern in adapted_patterns(module))
    yield from (f"freeze {pattern}" for pattern in frozen_patterns(tuning, module))


def adapted_patterns(module: nn.Module) -> list[str]:
    tree = ModuleTree(module)
    return tree.compress(path for path in linear_paths(module) if f"{path}.{DOWN}" in tree.modules)


def frozen_patterns(tuning: Tuning, module: nn.Module) -> list[str]:
    """Each names the largest module that is wholly frozen."""
    if not tuning.freeze:
        return []
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    frozen = set(frozen_names(names, tuning.freeze))
    mixed = {prefix for name in names if name not in frozen for prefix in paths.prefixes(name)}
    largest = (next(p for p in paths.prefixes(name) if p not in mixed) for name in frozen)
    return _tree_of(names).compress(largest)


def _tree_of(parameters: Iterable[str]) -> ModuleTree:
    """A tree whose leaves are parameters, so that a pattern can name one."""
    nodes = {"": nn.Module()}
    for path in (prefix for name in parameters for prefix in paths.prefixes(name)):
        if path not in nodes:
            parent, _, name = path.rpartition(".")
            nodes[path] = nn.Module()
            nodes[parent].add_module(name, nodes[path])
    return ModuleTree(nodes[""])


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")
