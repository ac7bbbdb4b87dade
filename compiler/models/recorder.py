"""Runs a constructor without memory: its tensors are made on the meta device, and taped.

The default device stays the CPU, so the constructor takes the path that it takes in plain
PyTorch; under `torch.device("meta")`, transformers and parts of `nn.init` skip their work.
Tensors made from data (`torch.tensor`, `from_numpy`, `torch.load`) are real. When the
constructor reads a meta tensor, its values are computed from the tape.
"""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from shardwright.compiler.models.tape import (
    NotReproducible,
    Operator,
    Tape,
    is_meta,
    is_random,
    name_arguments,
    takes_only_shape,
    tensors_in,
    written_arguments,
)

READ_LIMIT = 64 * 2**20
"""The largest tensor, in bytes, whose values a constructor may read."""
OWN_GENERATOR_LIMIT = 2**20
"""The most elements that are drawn from a generator that the constructor brings."""

_META = torch.device("meta")
_CPU = torch.device("cpu")
_GET_IS_META = inspect.getattr_static(torch.Tensor, "is_meta").__get__
_SET_DATA = inspect.getattr_static(torch.Tensor, "data").__set__
_READERS = {"tolist", "numpy", "__array__", "__format__"}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_OUTPUT_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def record_construction() -> Iterator[Tape]:
    tape = Tape()
    with (
        _fixed_seeds(),
        mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal),
        _PythonCalls(tape),
        _OperatorCalls(tape),
    ):
        yield tape


class _OperatorCalls(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        arguments = name_arguments(func, args, kwargs)
        written = tensors_in([arguments[name] for name in written_arguments(func)])
        with torch._C.DisableTorchFunction():
            if _needs_real_values(func, arguments, written):
                return self._run(func, arguments)
            if arguments.get("generator") is not None and _is_small(arguments, written):
                return self._draw_from_own_generator(func, arguments, written)
            return self._record(func, arguments, written)

    def _record(self, op: Operator, arguments: dict[str, Any], written: list[torch.Tensor]) -> Any:
        on_meta = tree_map_only(torch.Tensor, _stand_in, arguments)
        if "device" in on_meta:
            on_meta["device"] = _META
        if is_random(op) and written:
            result = written[0]  # The meta kernel would do nothing, slowly.
        else:
            try:
                result = op(**on_meta)
            except (RuntimeError, NotImplementedError):
                if written or not _OUTPUT_DEPENDS_ON_VALUES.intersection(op.tags):
                    raise
                return self._run(op, arguments)
        made = tensors_in(result)
        if written or not all(map(self.tape.knows, made)):  # Else a view that is not marked as one.
            self.tape.record(op, arguments, written or made)
        return result

    def _run(self, op: Operator, arguments: dict[str, Any]) -> Any:
        real = _read(self.tape, arguments)
        if "device" in real:
            real["device"] = _CPU
        return op(**real)

    def _draw_from_own_generator(
        self, op: Operator, arguments: dict[str, Any], written: list[torch.Tensor]
    ) -> torch.Tensor:
        """A constructor that brings a generator wants exactly its numbers, whatever the seed."""
        values = self._run(op, arguments)
        if not written:
            return values
        copy = {"self": written[0], "src": values}
        return self._record(torch.ops.aten.copy_.default, copy, written)


class _PythonCalls(TorchFunctionMode):
    """Handles the calls that would lose or miss a meta tensor's values before any operator runs."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func == _GET_IS_META:
            return False
        if func == _SET_DATA:
            target, data = args
            args = (target, data.to(_META) if is_meta(target) else _read(self.tape, data))
        elif name in _READERS:
            args = _read(self.tape, args)
        elif name in ("__getitem__", "__setitem__"):
            args = (args[0], _lists_as_tensors(args[1]), *args[2:])
        elif func in _FROM_DATA and args and _is_data(args[-1]):
            args = (*args[:-1], _read(self.tape, args[-1]))
            kwargs = kwargs | {"device": _CPU}
        return func(*args, **kwargs)


def _read(tape: Tape, tree: Any) -> Any:
    """`tree` with real tensors in the place of its meta tensors."""

    def read(tensor: torch.Tensor) -> torch.Tensor:
        return tape.compute(tensor, READ_LIMIT) if is_meta(tensor) else tensor

    try:
        with _disable_current_modes():
            return tree_map_only(torch.Tensor, read, tree)
    except NotReproducible as error:
        raise RuntimeError(f"the constructor reads a tensor that {error}") from None


def _needs_real_values(op: Operator, arguments: dict[str, Any], written: list[Any]) -> bool:
    if written:
        return not any(map(is_meta, written))
    inputs = [] if takes_only_shape(op) else tensors_in(arguments)
    if inputs:
        return not any(map(is_meta, inputs)) and arguments.get("device") != _META
    # `torch.load` starts from an empty tensor, and then gives it a real storage.
    return arguments.get("size") == [0]


def _is_data(value: object) -> bool:
    # `torch.tensor([])` holds nothing to lose, and is how libraries ask for the default device.
    return not torch.is_tensor(value) and not (isinstance(value, list) and not value)


def _is_small(arguments: dict[str, Any], written: list[torch.Tensor]) -> bool:
    shape = written[0].shape if written else arguments.get("size", ())
    return math.prod(shape) <= OWN_GENERATOR_LIMIT


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_meta(tensor) else tensor.to(_META)


def _lists_as_tensors(index: Any) -> Any:
    """PyTorch would turn these lists into tensors on the indexed tensor's device."""
    if isinstance(index, tuple):
        return tuple(map(_lists_as_tensors, index))
    is_numbers = isinstance(index, list) and index and isinstance(index[0], int)
    return torch.tensor(index) if is_numbers else index


def _truncated_normal(
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Samples by the inverse of the distribution function, which never reads what it drew."""
    scale = std * math.sqrt(2)
    edge = 1 - torch.finfo(torch.float32).eps  # At 1 the inverse is infinite.
    low, high = (max(-edge, min(edge, math.erf((end - mean) / scale))) for end in (a, b))
    with torch.no_grad():
        tensor.uniform_(low, high, generator=generator)
        return tensor.erfinv_().mul_(scale).add_(mean).clamp_(a, b)


@contextmanager
def _fixed_seeds() -> Iterator[None]:
    """Makes real random numbers the same in every compile, and leaves the generators as found."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(2**31)  # Apart from the seeds of taped draws.
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
