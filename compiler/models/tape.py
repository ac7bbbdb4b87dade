"""What a constructor did to its tensors, kept so that any of them can be computed later."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Operator = Any  # An overload of an ATen operator; torch has no public name for its type.


class NotReproducible(Exception):
    """A tensor's values cannot be had. The message completes "the tensor ..."."""


@dataclass(frozen=True)
class View:
    """Where a meta tensor lay in its storage at one moment."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "View":
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return View(tensor.untyped_storage(), tensor.dtype, shape, tensor.stride(), offset)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its storage exactly once."""
        covered = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and stride != covered:
                return False
            covered *= size
        return covered * self.dtype.itemsize == self.storage.nbytes()


@dataclass(eq=False)
class Call:
    """One operator call. Its meta tensors are given as `View`s, and its real ones as copies."""

    op: Operator
    arguments: dict[str, Any]
    results: list[View]
    """What it wrote: the arguments that it changed, or else the tensors that it made."""
    needs: list["Call"] = field(default_factory=list, repr=False)
    position: int = 0
    draw: int | None = None
    """For a random operator, how many came before it."""

    @property
    def name(self) -> str:
        """The operator's name, the same for its in-place and out-of-place forms."""
        return operator_name(self.op)


# These overwrite what they are given without reading it.
_OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "eye"}


class Tape:
    def __init__(self) -> None:
        self.observed_draws: set[int] = set()
        """Random calls whose numbers have been computed, and so can no longer follow a seed."""
        self._last_write: dict[torch.UntypedStorage, Call] = {}
        self._calls = 0
        self._draws = 0

    def record(self, op: Operator, arguments: dict[str, Any], results: list[torch.Tensor]) -> None:
        call = Call(op, tree_map_only(torch.Tensor, _capture, arguments), [*map(View.of, results)])
        overwritten = written_arguments(op) if call.name in _OVERWRITING else []
        for name, value in call.arguments.items():
            if name == "self" and takes_only_shape(op):
                continue
            for view in views_in(value):
                is_replaced = name in overwritten and view.is_whole
                if not is_replaced and view.storage in self._last_write:
                    call.needs.append(self._last_write[view.storage])
        call.position = self._calls
        self._calls += 1
        if is_random(op):
            call.draw = self._draws
            self._draws += 1
        self._last_write.update((view.storage, call) for view in call.results)

    def history(self, view: View) -> list[Call]:
        """The calls that gave `view` its present values, in order."""
        found: set[Call] = set()
        pending = [self._last_write[view.storage]] if view.storage in self._last_write else []
        while pending:
            call = pending.pop()
            if call not in found:
                found.add(call)
                pending += call.needs
        return sorted(found, key=lambda call: call.position)

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._last_write

    def compute(self, tensor: torch.Tensor, limit: int, *, poison: bool = False) -> torch.Tensor:
        """The values of a tensor, by way of no tensor larger than `limit` bytes.

        Memory that nothing wrote reads as zero, or with `poison` as NaN.
        """
        if not is_meta(tensor):
            return tensor.detach()
        view = View.of(tensor)
        calls = self.history(view)
        value = evaluate(calls, view, limit, poison=poison)
        self.observed_draws.update(draws_in(calls))
        return value


def evaluate(calls: list[Call], view: View, limit: int, *, poison: bool = False) -> torch.Tensor:
    """Runs `calls` on the CPU and reads `view`."""
    storages = {result.storage for call in calls for result in call.results}
    if (largest := max((storage.nbytes() for storage in storages), default=0)) > limit:
        raise NotReproducible(
            f"needs a tensor of {largest / 2**20:,.0f} MiB to be computed while compiling, "
            f"and the limit is {limit / 2**20:,.0f} MiB"
        )
    memory = {
        storage: torch.full([storage.nbytes()], 0xFF if poison else 0, dtype=torch.uint8)
        for storage in storages
    }

    def real(view: View) -> torch.Tensor:
        if view.storage not in memory:
            raise NotReproducible("comes from a tensor that was made outside the constructor")
        storage = memory[view.storage].untyped_storage()
        return torch.empty(0, dtype=view.dtype).set_(storage, view.offset, view.shape, view.stride)

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for call in calls:
            if "empty" in call.name:
                continue
            arguments = dict(call.arguments)
            if takes_only_shape(call.op):
                like = arguments["self"]
                arguments["self"] = torch.empty(like.shape, dtype=like.dtype, device="meta")
            if "device" in arguments:
                arguments["device"] = torch.device("cpu")
            if call.draw is not None:
                torch.default_generator.manual_seed(call.draw)
                arguments.pop("generator", None)
            made = call.op(**tree_map_only(View, real, arguments))
            if not written_arguments(call.op):
                for result, value in zip(call.results, tensors_in(made), strict=True):
                    real(result).copy_(value)
    return real(view)


def name_arguments(op: Operator, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, defaults included."""
    schema = op._schema.arguments
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    return defaults | {each.name: arg for each, arg in zip(schema, args, strict=False)} | kwargs


def written_arguments(op: Operator) -> list[str]:
    return [arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def operator_name(op: Operator) -> str:
    return op.overloadpacket.__name__.rstrip("_")


def takes_only_shape(op: Operator) -> bool:
    name = operator_name(op)
    return name.startswith("new_") or name.endswith("_like")


def is_random(op: Operator) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def is_meta(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "meta"  # `Tensor.is_meta` is false while recording.


def draws_in(calls: Iterable[Call]) -> set[int]:
    return {call.draw for call in calls if call.draw is not None}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def views_in(tree: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]


def _capture(tensor: torch.Tensor) -> View | torch.Tensor:
    return View.of(tensor) if is_meta(tensor) else tensor.detach().clone()
