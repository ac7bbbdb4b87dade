"""Decides where each tensor's starting values come from: a file, a recipe, or the compiler."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from shardwright.backends.runtime.initial import STORED_FILE
from shardwright.compiler.models.recipes import NoRecipe, Recipe, fills_everything, find_recipe
from shardwright.compiler.models.saved import SavedWeights
from shardwright.compiler.models.tape import (
    NotReproducible,
    Tape,
    View,
    draws_in,
    is_meta,
    tensors_in,
)
from shardwright.compiler.models.tensors import NamedTensor
from shardwright.ir.diagnostics import UserError

# In bytes: what the compiler will compute for one parameter, for one buffer, and in all.
PARAMETER_LIMIT = 64 * 2**20
BUFFER_LIMIT = 2**30
TOTAL_LIMIT = 2 * 2**30

_GIVE_WEIGHTS = "give starting weights with `model.weights=FILE`"


@dataclass
class StartingValues:
    inits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By tensor; backends/runtime/initial.py has the format."""
    buffer_values: dict[str, torch.Tensor] = field(default_factory=dict)
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    unseeded: list[str] = field(default_factory=list)

    def store(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Keeps a computed value, once however many layers have it."""
        value = value.clone(memory_format=torch.contiguous_format)
        digest = hashlib.sha256(f"{value.dtype} {list(value.shape)}".encode())
        digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
        key = digest.hexdigest()[:16]
        self.inits[name] = {"stored": key}
        self.stored.setdefault(key, value)
        if sum(each.nbytes for each in self.stored.values()) > TOTAL_LIMIT:
            raise NotReproducible(
                f"takes what is computed while compiling above {TOTAL_LIMIT / 2**30:g} GiB"
            )
        return self.stored[key]

    def files(self) -> dict[str, bytes]:
        return {STORED_FILE: safetensors.torch.save(self.stored)} if self.stored else {}


def find_starting_values(
    tensors: list[NamedTensor], tape: Tape, saved: SavedWeights | None
) -> StartingValues:
    values = StartingValues()
    fresh = []
    for named in tensors:
        if saved and named.name in saved.keys:
            key = saved.keys[named.name]
            values.inits[named.name] = {"file": str(saved.files.path), "key": key}
            if named.is_buffer:
                values.buffer_values[named.name] = saved.read(key, named.tensor.dtype)
        elif named.is_buffer:
            _compute_buffer(named, tape, values)
        else:
            fresh.append(named)

    recipes, obstacles = _find_recipes(fresh, tape)
    streams: dict[int, str] = {}
    for named in fresh:
        if named.name in recipes:
            values.inits[named.name] = {"steps": _steps(named, recipes[named.name], streams)}
        else:
            _compute_parameter(named, obstacles[named.name], tape, values)
    return values


def compute_held_tensors(module: nn.Module, tensors: list[NamedTensor], tape: Tape) -> None:
    """Gives their values to the tensors that a module keeps in lists, tuples and dicts."""
    named = {id(each.tensor) for each in tensors}
    internal = set(vars(nn.Module()))

    def is_held(tensor: torch.Tensor) -> bool:
        return is_meta(tensor) and id(tensor) not in named and not tensor.requires_grad

    def compute(tensor: torch.Tensor) -> torch.Tensor:
        return tape.compute(tensor, BUFFER_LIMIT) if is_held(tensor) else tensor

    for path, owner in module.named_modules():
        for name, value in list(vars(owner).items()):
            if name not in internal and any(map(is_held, tensors_in(value))):
                try:
                    setattr(owner, name, tree_map_only(torch.Tensor, compute, value))
                except NotReproducible as error:
                    place = f"{path}.{name}".lstrip(".")
                    raise UserError(f"a tensor in `{place}` {error}", key="model") from None


def _find_recipes(
    parameters: list[NamedTensor], tape: Tape
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """Recipes for the parameters that can have one, and for each of the others the reason."""
    recipes: dict[str, Recipe] = {}
    obstacles: dict[str, str] = {}
    draws: dict[str, set[int]] = {}
    routes = defaultdict(set)
    for named in parameters:
        if not is_meta(named.tensor):
            obstacles[named.name] = "it is made from data"
            continue
        view = View.of(named.tensor)
        calls = tape.history(view)
        draws[named.name] = draws_in(calls)
        try:
            recipes[named.name] = find_recipe(calls, view)
        except NoRecipe as error:
            obstacles[named.name] = f"it is made with `{error}`, which a rank cannot do to a part"
        for step in recipes.get(named.name, ()):
            if step.draw is not None:
                routes[step.draw].add((step.route, view.shape))

    # Replay draws other numbers than computing does, and other numbers in each layout. Tensors
    # that are related through a draw, such as a weight and its norm, must be computed together.
    computed = tape.observed_draws | {draw for draw, seen in routes.items() if len(seen) > 1}
    computed = computed.union(*(draws.get(name, ()) for name in obstacles))
    while related := [name for name in recipes if draws[name] & computed]:
        for name in related:
            del recipes[name]
            obstacles[name] = "the constructor also puts its random numbers to another use"
            computed |= draws[name]
    return recipes, obstacles


def _steps(named: NamedTensor, recipe: Recipe, streams: dict[int, str]) -> list[dict[str, Any]]:
    if not fills_everything(recipe, tuple(named.tensor.shape)):
        raise _never_initialised(named.name)
    # A draw is named after its first parameter, so it does not depend on the rest of the model.
    return [
        step.to_json(
            None if step.draw is None else streams.setdefault(step.draw, f"{named.name}:{index}")
        )
        for index, step in enumerate(recipe)
    ]


def _compute_parameter(
    named: NamedTensor, obstacle: str, tape: Tape, values: StartingValues
) -> None:
    try:
        value = tape.compute(named.tensor, PARAMETER_LIMIT, poison=True)
        values.store(named.name, value)
    except NotReproducible as error:
        message = f"cannot reproduce how `{named.name}` is initialised"
        note = f"{obstacle}, so it {error}"
        raise UserError(message, key="model", note=note, help=_GIVE_WEIGHTS) from None
    if value.isnan().any():
        raise _never_initialised(named.name)
    if is_meta(named.tensor) and draws_in(tape.history(View.of(named.tensor))):
        values.unseeded.append(named.name)


def _compute_buffer(named: NamedTensor, tape: Tape, values: StartingValues) -> None:
    try:
        value = tape.compute(named.tensor, BUFFER_LIMIT)
        values.buffer_values[named.name] = values.store(named.name, value)
    except NotReproducible as error:
        fix = _GIVE_WEIGHTS if named.persistent else "compute what is needed of it in `forward`"
        raise UserError(f"the buffer `{named.name}` {error}", key="model", help=fix) from None


def _never_initialised(name: str) -> UserError:
    return UserError(
        f"`{name}` is never initialised, in whole or in part",
        key="model",
        note="`torch.empty` and `torch.Tensor(...)` leave whatever was in memory",
        help=f"initialise it in the constructor, or {_GIVE_WEIGHTS}",
    )
