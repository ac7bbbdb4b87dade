"""What a dry run puts in the place of the network, the host, the disk and tensors' values."""

import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from inspect import getmembers, isfunction
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.backends.runtime.collectives import ALL_GATHER, REDUCE_SCATTER
from shardwright.compiler.check.traffic import Event, Ranks, batch_awaited, transfer

META = torch.device("meta")
_PACKAGES = ("blocks", "evaluation", "runtime", "stages", "train")


@dataclass
class Network:
    """torch.distributed for one rank. Nothing moves, and `record` is told of every event."""

    world: Ranks
    rank: int = 0
    record: Callable[[Event], None] = lambda event: None

    def installed(self) -> Any:
        functions: dict[str, Any] = {
            "get_rank": lambda: self.rank,
            "get_backend": lambda group: "nccl",
            "get_process_group_ranks": list,
            "new_group": lambda ranks, timeout: tuple(ranks),
            "all_reduce": self._all_reduce,
            ALL_GATHER: partial(self._resize, "all_gather"),
            REDUCE_SCATTER: partial(self._resize, "reduce_scatter"),
            "all_to_all_single": self._all_to_all,
            "P2POp": self._describe_transfer,
            "batch_isend_irecv": self._exchange,
        }
        return patch.multiple(dist, **functions)

    def _all_reduce(
        self, tensor: Tensor, op: Any = None, group: Ranks | None = None, async_op: bool = False
    ) -> Any:
        return self._issue("all_reduce", tensor, group, async_op)

    def _resize(
        self, kind: str, output: Tensor, input: Tensor, group: Ranks, async_op: bool = False
    ) -> Any:
        whole, part = (output, input) if kind == "all_gather" else (input, output)
        if whole.numel() != part.numel() * len(group) or whole.dtype != part.dtype:
            raise ValueError(f"the tensors of this {kind} do not fit {len(group)} ranks")
        return self._issue(kind, whole, group, async_op)

    def _all_to_all(
        self, output: Tensor, input: Tensor, *sizes: list[int], group: Ranks, async_op: bool = False
    ) -> Any:
        received, sent = sizes or [[len(input) // len(group)] * len(group)] * 2
        fits = (sum(received), sum(sent), len(sent)) == (len(output), len(input), len(group))
        if not fits or (output.shape[1:], output.dtype) != (input.shape[1:], input.dtype):
            raise ValueError(f"the tensors of this all_to_all do not fit {len(group)} ranks")
        return self._issue("all_to_all", max(output, input, key=len), group, async_op)

    def _issue(self, kind: str, tensor: Tensor, group: Ranks | None, async_op: bool) -> Any:
        event = Event(kind, group or self.world, tensor.dtype, tensor.numel())
        self.record(event)
        return SimpleNamespace(wait=lambda: self.record(event.awaited())) if async_op else None

    def _describe_transfer(self, function: Any, tensor: Tensor, peer: int, group: Ranks) -> Event:
        kind = "send" if function is dist.isend else "receive"
        return transfer(kind, peer, tensor.dtype, tensor.numel())

    def _exchange(self, events: Sequence[Event]) -> list[Any]:
        for event in events:
            self.record(event)
        return [SimpleNamespace(wait=lambda: self.record(batch_awaited(*events[0].ranks)))]


@contextmanager
def program_on_meta(out: Path) -> Iterator[None]:
    """Make the program's modules importable, with every tier on the meta device."""

    def forget() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
        return {name: sys.modules.pop(name) for name in names}

    with ExitStack() as stack:
        stack.callback(sys.modules.update, forget())
        stack.callback(forget)
        stack.enter_context(patch.object(sys, "path", [str(out.resolve()), *sys.path]))
        stack.enter_context(patch.object(sys, "dont_write_bytecode", True))
        # The runtime reads two values in a step: a count of skipped steps, and the first NaN.
        never = torch.iinfo(torch.int64).max
        stack.enter_context(_reading("item", lambda x: 0))
        stack.enter_context(_reading("tolist", lambda x: [never] * len(x)))
        stack.enter_context(patch.object(torch, "_fused_sgd_", lambda *args, **kwargs: None))
        stack.enter_context(torch.no_grad())
        importlib.invalidate_caches()
        if (out / "runtime" / "stores.py").exists():  # Release 0.1.0 has no tiers.
            _keep_tiers_on_meta()
        yield


def _reading(method: str, value: Callable[[Tensor], Any]) -> Any:
    real = getattr(Tensor, method)
    return patch.object(Tensor, method, lambda x: value(x) if x.is_meta else real(x))


def _keep_tiers_on_meta() -> None:
    """These modules are the program's own copies, and are dropped after the run."""
    stores, lanes, optimizer = (
        vars(importlib.import_module(f"runtime.{name}"))
        for name in ("stores", "lanes", "optimizer")
    )

    def empty(self: Any, tier: str, size: int, dtype: torch.dtype) -> Any:
        memory = torch.empty(size, dtype=dtype, device=META)
        return stores["MemoryStore"](memory, offloaded=tier != "none")

    def move(self: Any, store: Any, tensor: Tensor) -> Any:
        return lanes["Transfer"](None)

    tiers = stores["Tiers"]
    tiers.empty, tiers.start_load, tiers.start_save, tiers.start_add = empty, move, move, move
    lanes["new_buffer"] = lambda page, pinned: torch.empty(4 * page, dtype=torch.uint8, device=META)
    optimizer["Optimizer"]._device = lambda self: META


def remember_calls(blocks: ModuleType, network: Network) -> None:
    """Run each function of `blocks` once for each form of its arguments, and then replay it.

    Meta tensors have no values, so another layer or micro-batch could only do the same again.
    """
    known: dict[Hashable, tuple[Any, list[Event]]] = {}

    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key, record = (function, network.rank, _form((args, kwargs))), network.record
        if key in known:
            for event in known[key][1]:
                record(event)
            return known[key][0]
        events: list[Event] = []

        def note(event: Event) -> None:
            events.append(event)
            record(event)

        with patch.object(network, "record", note):
            known[key] = function(*args, **kwargs), events
        return known[key][0]

    for name, function in getmembers(blocks, isfunction):
        if function.__module__ == blocks.__name__:
            setattr(blocks, name, partial(call, function))


def _form(value: Any) -> Hashable:
    """All that can change which operators a block runs. Seeds and batches differ only in values."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return tuple(value), *map(_form, value.values())
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    if is_dataclass(value) and hasattr(value, "group"):
        return tuple(getattr(value, field.name) for field in fields(value))
    return value if isinstance(value, int | float | str) else type(value).__name__
