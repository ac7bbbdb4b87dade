"""The layers and parameters that the patterns of `model.lora` and `model.freeze` name."""

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from shardwright.compiler.config.schema.model import LoraConfig
from shardwright.compiler.trace.experts import expert_modules
from shardwright.compiler.tuning.adapters import TARGETS, is_linear
from shardwright.ir import paths
from shardwright.ir.diagnostics import UserError

FREEZE = "model.freeze"


@dataclass(frozen=True)
class Tuning:
    """The `model` settings of the same names, once statements have had their say."""

    freeze: list[str] = field(default_factory=list)
    lora: LoraConfig | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From the `model` section of a program's settings."""
        return cls(settings["freeze"], settings["lora"] and LoraConfig(**settings["lora"]))


def linear_paths(module: nn.Module) -> list[str]:
    return [path for path, each in module.named_modules(remove_duplicate=False) if is_linear(each)]


def target_paths(module: nn.Module, patterns: Sequence[str] | None) -> list[str]:
    """None stands for those in numbered layers, which leaves out the head."""
    linears = linear_paths(module)
    if patterns is not None:
        _refuse_experts(module, patterns)
        found = _select(linears, patterns, TARGETS, "linear layer")
    else:
        found = [path for path in linears if any(map(str.isdecimal, path.split(".")))]
    if not found:
        note = "the model has none in a numbered layer" if patterns is None else None
        help = f"name some in `{TARGETS}`, or leave `model.lora` out"
        raise UserError("no linear layer gets an adapter", key=TARGETS, note=note, help=help)
    return found


def frozen_names(parameters: Collection[str], patterns: Sequence[str]) -> list[str]:
    return _select(parameters, patterns, FREEZE, "parameter")


def _select(names: Collection[str], patterns: Iterable[str], key: str, noun: str) -> list[str]:
    """A pattern takes the names that it matches, and all in the modules that it matches."""
    within = defaultdict(list)
    for name in names:
        for prefix in paths.prefixes(name):
            within[prefix].append(name)
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := _matching(within, pattern)):
            nearest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise UserError(
                f"`{pattern}` matches no {noun}",
                key=key,
                note="the nearest are " + ", ".join(f"`{name}`" for name in nearest)
                if nearest
                else "the model has none",
                help="`*` stands for any text, and a module for all that is in it",
            )
        found.update(name for match in matches for name in within[match])
    return [name for name in names if name in found]


def _matching(names: Collection[str], pattern: str) -> list[str]:
    """It starts at the model's root or, if nothing matches there, after any dot."""
    at_root = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return at_root or [name for name in names if fnmatch.fnmatchcase(name, f"*.{pattern}")]


def _refuse_experts(module: nn.Module, patterns: Iterable[str]) -> None:
    """`down_proj` may name dense layers too, which must not get their adapters alone in silence."""
    experts = expert_modules(module)
    stacked = [
        name
        for path, each in module.named_modules()
        if each in experts
        for name in (path, *(f"{path}.{stack}" for stack, _ in each.named_parameters()))
    ]
    names = {p for name in (*stacked, *linear_paths(module)) for p in paths.prefixes(name)}
    for pattern in patterns:
        matches = set(_matching(names, pattern))
        for name in stacked:
            if next((p for p in paths.prefixes(name) if p in matches), None) == name:
                raise UserError(
                    f"`{pattern}` names experts, which cannot have adapters",
                    key=TARGETS,
                    note=f"`{name}` holds the matrices of all of a layer's experts in stacks",
                    help="name only linear layers, such as those of the attention",
                )
