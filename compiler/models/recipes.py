"""Reads a tensor's history as a recipe: a few steps that a rank can replay on any part of it.

Fills, copies and pointwise arithmetic with numbers have recipes, on a whole tensor or on a box
of it. backends/runtime/fresh.py replays them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwright.backends.runtime.fresh import replay
from shardwright.compiler.models.tape import Call, View, written_arguments

Box = tuple[tuple[int, int], ...]
Arguments = dict[str, Any]

_MAX_STEPS = 1024


@dataclass(frozen=True)
class Step:
    op: str
    args: tuple[float | None, ...] = ()
    box: Box | None = None
    draw: int | None = None
    """The random call that it stands for."""
    route: tuple[Any, ...] = ()
    """The reshapes and slices that its random numbers went through on their way here."""

    def to_json(self, stream: str | None = None) -> dict[str, Any]:
        step: dict[str, Any] = {"op": self.op, "args": list(self.args)}
        if self.box:
            step["box"] = [list(side) for side in self.box]
        if stream:
            step["stream"] = stream
        return step


Recipe = tuple[Step, ...]


def _constant(argument: str) -> Callable[[Arguments], tuple[Any, ...]]:
    return lambda a: ("constant", a[argument])


# Operators that replace every value: the step and its numbers.
_FILLS: dict[str, Callable[[Arguments], tuple[Any, ...]]] = {
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], lambda a: ("constant", 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda a: ("constant", 1)),
    **dict.fromkeys(["full", "full_like", "new_full"], _constant("fill_value")),
    **dict.fromkeys(["randn", "randn_like"], lambda a: ("normal", 0, 1)),
    **dict.fromkeys(["rand", "rand_like"], lambda a: ("uniform", 0, 1)),
    "fill": _constant("value"),
    "scalar_tensor": _constant("s"),
    "normal": lambda a: ("normal", a["mean"], a["std"]),
    "uniform": lambda a: ("uniform", a["from"], a["to"]),
    "eye": lambda a: ("eye",),
}

# Pointwise operators on `self`: the arguments that must be numbers.
_POINTWISE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["abs", "erfinv", "exp", "expm1", "log", "log1p", "neg", "reciprocal"], ()),
    **dict.fromkeys(["rsqrt", "sigmoid", "sqrt", "tanh"], ()),
    **dict.fromkeys(["add", "sub", "mul", "div"], ("other",)),
    "pow": ("exponent",),
    "clamp": ("min", "max"),
    "clamp_min": ("min",),
    "clamp_max": ("max",),
}


class NoRecipe(Exception):
    """The history holds something that a recipe cannot say. The message names the operator."""


def find_recipe(calls: list[Call], view: View) -> Recipe:
    """The recipe for `view`, given the calls that made it."""
    reader = _Reader(view)
    for call in calls:
        try:
            reader.follow(call)
        except NoRecipe:
            raise NoRecipe(call.name) from None
    return reader.read(view)


def fills_everything(recipe: Recipe, shape: tuple[int, ...]) -> bool:
    """Whether each element gets a value."""
    whole = tuple((0, size) for size in shape)
    boxes = [step.box or whole for step in recipe if step.op not in _POINTWISE]
    # The boxes' edges cut the tensor into cells that are each filled entirely or not at all.
    edges = [sorted({end for box in (whole, *boxes) for end in box[d]}) for d in range(len(shape))]
    filled = torch.zeros([len(ends) - 1 for ends in edges], dtype=torch.bool)
    for box in boxes:
        filled[tuple(slice(*map(e.index, side)) for e, side in zip(edges, box, strict=True))] = True
    return bool(filled.all())


class _Reader:
    """Follows calls, keeping for each storage a whole view of it and that view's recipe."""

    def __init__(self, target: View) -> None:
        self.target = target
        self.storages: dict[torch.UntypedStorage, tuple[View, Recipe]] = {}

    def follow(self, call: Call) -> None:
        if len(call.results) != 1:
            raise NoRecipe
        name, arguments, [result] = call.name, call.arguments, call.results
        if not result.dtype.is_floating_point:
            raise NoRecipe
        if "empty" in name:
            self.write(result, ())
        elif name in _FILLS:
            op, *numbers = _FILLS[name](arguments)
            self.write(result, (Step(op, self.numbers(numbers), draw=call.draw),))
        elif name == "copy" and isinstance(arguments["src"], View) and arguments["src"] == result:
            pass  # `x[i] *= 2` ends by assigning the slice to itself.
        elif name in ("clone", "_to_copy", "copy"):
            self.write(result, self.copied(arguments.get("src", arguments["self"]), result))
        elif name == "cat":
            self.concatenate(arguments["tensors"], arguments["dim"], result)
        elif name in _POINTWISE:
            if arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode"):
                raise NoRecipe
            step = Step(name, self.numbers([arguments[key] for key in _POINTWISE[name]]))
            if written_arguments(call.op) == ["self"]:
                self.append(result, (step,))
            else:
                self.write(result, (*self.copied(arguments["self"], result), step))
        else:
            raise NoRecipe

    def read(self, view: View) -> Recipe:
        if view.storage not in self.storages:
            raise NoRecipe("a tensor from outside the constructor")
        base, recipe = self.storages[view.storage]
        if view == base:
            return recipe
        is_broadcast = any(n > 1 and not s for n, s in zip(view.shape, view.stride, strict=True))
        if view.dtype != base.dtype or (is_broadcast and _is_random(recipe)):
            raise NoRecipe("expand")
        return _moved(recipe, view)

    def write(self, view: View, recipe: Recipe) -> None:
        if not view.is_whole:
            self.append(view, _moved(recipe, view))
        elif view != self.target and view.storage is self.target.storage and self.target.is_whole:
            # Kept in its final layout, since later boxes could not be carried over to that.
            self.storages[view.storage] = (self.target, _moved(recipe, view))
        else:
            self.storages[view.storage] = (view, recipe)

    def append(self, view: View, steps: Recipe) -> None:
        if view.storage not in self.storages:
            raise NoRecipe
        base, recipe = self.storages[view.storage]
        if view.dtype != base.dtype or len(recipe) >= _MAX_STEPS:
            raise NoRecipe
        if view.numel:
            box = None if view.is_whole else _box_in(base, view)
            self.storages[view.storage] = (base, (*recipe, *(replace(s, box=box) for s in steps)))

    def copied(self, source: Any, result: View) -> Recipe:
        """The recipe of `source`, broadcast to the shape of `result`."""
        if not isinstance(source, View):
            return (Step("constant", self.numbers([source])),)
        recipe = self.read(source)
        if source.shape == result.shape:
            return recipe
        if source.numel != result.numel and _is_random(recipe):
            raise NoRecipe
        return _moved(recipe, result)

    def concatenate(self, parts: list[Any], dim: int, result: View) -> None:
        self.write(result, ())
        offset = result.offset
        for part in parts:
            if len(part.shape) != len(result.shape):
                raise NoRecipe
            place = replace(result, shape=tuple(part.shape), offset=offset)
            self.write(place, self.copied(part, place))
            offset += part.shape[dim] * result.stride[dim]

    def numbers(self, values: list[Any]) -> tuple[float | None, ...]:
        return tuple(None if value is None else self.number(value) for value in values)

    def number(self, value: Any) -> float:
        if isinstance(value, View):
            recipe = self.read(value)
            if value.numel != 1 or _is_random(recipe) or not fills_everything(recipe, value.shape):
                raise NoRecipe
            steps = [step.to_json() for step in recipe]
            value = replay(steps, 0, value.shape, tuple(map(range, value.shape)))
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise NoRecipe
        return float(value)


def _is_random(recipe: Recipe) -> bool:
    return any(step.draw is not None for step in recipe)


def _moved(recipe: Recipe, view: View) -> Recipe:
    """A recipe in another layout: the same, as long as it treats all elements alike."""
    if any(step.box or step.op == "eye" for step in recipe):
        raise NoRecipe("view")
    turn = (view.shape, view.stride, view.offset)
    return tuple(replace(step, route=(*step.route, turn)) for step in recipe)


def _box_in(base: View, view: View) -> Box:
    """The box of `base` that holds the same elements as `view`."""
    sizes = {s: n for n, s in zip(view.shape, view.stride, strict=True) if n > 1}
    box = [(0, 1)] * len(base.shape)
    offset, covered = view.offset, 1
    for dim in sorted(range(len(base.shape)), key=lambda dim: -base.stride[dim]):
        if base.shape[dim] > 1:
            start, offset = divmod(offset, base.stride[dim])
            size = sizes.get(base.stride[dim], 1)
            box[dim] = (start, min(start + size, base.shape[dim]))
            covered *= box[dim][1] - start
    if covered != view.numel:
        raise NoRecipe
    return tuple(box)
