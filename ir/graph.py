"""The Graph: a model as a chain of calls to blocks of SSA operators."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal

import torch

from shardwright.ir.strategy import Mesh
from shardwright.ir.types import TensorType

Phase = Literal["forward", "backward", "weight_grad"]
Role = Literal["trainable", "frozen", "buffer"]

CONSTANTS = "constants"
"""No call has this name: it is kept for the buffers from which a graph's constants follow."""


class Device(Enum):
    RUN = "device"


DEVICE = Device.RUN
"""Stands for the device that the program runs on; the graph names no other."""


@dataclass(eq=False)
class Value:
    """The result of one operator, or an input of a region. Values compare by identity."""

    type: TensorType
    name: str = ""
    """A hint for readers, taken from the user's code where there is one. Need not be unique."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype


@dataclass(frozen=True)
class Origin:
    """The module and the source line that an operator came from."""

    module: str = ""
    file: str = ""
    line: int = 0
    text: str = ""


@dataclass(frozen=True, eq=False)
class Op:
    """One operator: ATen's (by its name without the overload) or one of `ir.operators`.

    An argument is a `Value`, None, a bool, int, float or str, a `torch.dtype`, `DEVICE`, a
    `Tiling`, or a tuple of arguments. An ATen operator has all its positional arguments, defaults
    included, and those keyword-only arguments that differ from their defaults.
    """

    kind: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Value, ...]
    origin: Origin = Origin()
    regions: tuple["Region", ...] = ()
    """Closed sub-graphs: the forward and backward of a `function`."""
    stream: int | None = None
    """For a random operator, its number within the block; its generator is seeded from this."""

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(values_in((self.args, tuple(self.kwargs.values()))))

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def on(self, operands: Iterable[Any]) -> "Op":
        """The same operator with its operands replaced by position."""
        remaining = iter(operands)
        args, kwargs = map_values((self.args, dict(self.kwargs)), lambda _: next(remaining))
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True, eq=False)
class Region:
    inputs: tuple[Value, ...] = ()
    ops: tuple[Op, ...] = ()
    outputs: tuple[Value, ...] = ()

    def defined(self) -> Iterator[Value]:
        yield from self.inputs
        for op in self.ops:
            yield from op.results

    def used(self) -> Iterator[Value]:
        for op in self.ops:
            yield from op.operands
        yield from self.outputs

    def producers(self) -> dict[Value, Op]:
        return {result: op for op in self.ops for result in op.results}

    def users(self) -> dict[Value, list[Op]]:
        users: dict[Value, list[Op]] = {value: [] for value in self.defined()}
        for op in self.ops:
            for operand in op.operands:
                users.setdefault(operand, []).append(op)
        return users


@dataclass(frozen=True, eq=False)
class Block:
    """A body shared by the calls that have the same structure.

    A later phase may use the values of an earlier one; those are what the block saves. The
    backward takes the gradients of the outputs that have one and returns those of the inputs.
    """

    name: str
    phases: Mapping[Phase, Region]

    @property
    def forward(self) -> Region:
        return self.phases["forward"]

    def ops(self) -> Iterator[Op]:
        for region in self.phases.values():
            yield from region.ops

    def saved(self, phase: Phase) -> tuple[Value, ...]:
        """The values that are alive when `phase` ends, because a later phase reads them."""
        regions = list(self.phases.values())
        end = list(self.phases).index(phase) + 1
        needed = {value for region in regions[end:] for value in region.used()}
        return tuple(v for region in regions[:end] for v in region.defined() if v in needed)


@dataclass(frozen=True)
class Parameter:
    """A parameter or buffer, under the model's own name."""

    name: str
    type: TensorType
    role: Role = "trainable"
    muon_steps: int = 0
    """If Muon steps it, the length of the iteration that orthogonalises its update."""


@dataclass(frozen=True)
class Call:
    """One link of the chain: its inputs are the outputs of the call before it."""

    name: str
    """Unique in the graph. For a layer, its module path."""
    block: str
    module: str = ""
    """The path that the block's module names are relative to."""
    weights: Mapping[str, str] = field(default_factory=dict)
    """The block's name for each parameter and buffer, to the model's name."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    layer: bool = False
    """Whether the call is one of the model's repeated layers."""
    chunk: int = 0
    """The piece of the pipeline that runs it."""


@dataclass(frozen=True, eq=False)
class Graph:
    parameters: Mapping[str, Parameter]
    blocks: Mapping[str, Block]
    calls: tuple[Call, ...]
    constants: Region = Region()
    """Tables that depend on no input or parameter, computed once. Output names are unique."""
    mesh: Mesh = field(default_factory=Mesh)

    def block_of(self, call: Call) -> Block:
        return self.blocks[call.block]

    @property
    def trains(self) -> bool:
        """Whether there is any phase but the forward."""
        return any(len(block.phases) > 1 for block in self.blocks.values())

    @property
    def chunks(self) -> int:
        return self.calls[-1].chunk + 1

    def calls_in(self, chunk: int) -> range:
        indices = self._by_chunk.get(chunk, [])
        return range(indices[0], indices[-1] + 1)

    @cached_property
    def _by_chunk(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for index, call in enumerate(self.calls):
            found.setdefault(call.chunk, []).append(index)
        return found


def values_in(arg: Any) -> Iterator[Value]:
    if isinstance(arg, Value):
        yield arg
    elif isinstance(arg, tuple):
        for item in arg:
            yield from values_in(item)


def map_values(arg: Any, function: Callable[[Value], Any]) -> Any:
    """`arg`, or a mapping of arguments, with `function` applied to each value in it."""
    if isinstance(arg, Value):
        return function(arg)
    if isinstance(arg, tuple):
        return tuple(map_values(item, function) for item in arg)
    if isinstance(arg, dict):
        return {name: map_values(item, function) for name, item in arg.items()}
    return arg
