"""Runs a program's train.py in one rank, watching it from outside.

Started as `probe.py SCRATCH OUT [train.py's flags]`.
"""

import faulthandler
import functools
import importlib
import inspect
import os
import runpy
import signal
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.compiler.check import dropout, messages
from shardwright.compiler.check.messages import (
    Crash,
    LossScale,
    Pause,
    Piece,
    Point,
    Record,
    Refusal,
)
from shardwright.compiler.check.muon import SEEN, Witness
from shardwright.ir.autocast import widened


class Probe:
    """A program brings its runtime. Release 0.1.0's has no stores, masters or loss scale."""

    def __init__(self, scratch: Path) -> None:
        self._connection = Client(str(scratch / messages.SOCKET), family="AF_UNIX")
        self._shares: dict[str, list[Any]] = defaultdict(list)
        self._buckets: list[Any] = []
        self._records: dict[int | None, list[Record]] = defaultdict(list)
        self._watched: Collection[int] = ()
        self._micro_batch: int | None = None
        self._in_block = False
        self._witness = Witness()

    def serve(self, message: object) -> Any:
        """Say where this rank is, and answer requests until one is to go on. Returns its orders."""
        try:
            messages.send(self._connection, message)
            while True:
                request, argument = messages.receive(self._connection)
                if request == "go":
                    return argument
                messages.send(self._connection, self._answer(request, argument))
        except (EOFError, OSError):
            os._exit(0)  # The check is over. Unwinding would have the program save a checkpoint.

    def pause(self, point: Point, content: object = None) -> Any:
        return self.serve(Pause(point, content))

    def _answer(self, request: str, argument: Any) -> object:
        if request == "records":
            return self._records.pop(argument, [])
        if request in SEEN:
            return self._witness.take(request, argument)
        if request == "stale":
            return [bucket.name for bucket in self._buckets if _is_stale(bucket)]
        return [
            Piece(box.offsets, _copy(box.view(flat)))
            for share in self._shares[argument]
            if (part := getattr(share, request)) is not None
            for flat in [part if isinstance(part, Tensor) else part.read()]
            for box in share.boxes
        ]

    def attach(self, results: Mapping[str, int], micro_batches: Collection[int]) -> None:
        """`results` has the number of boundary values that each function of blocks.py returns."""
        self._watched = micro_batches
        blocks = importlib.import_module("blocks")
        for name, count in results.items():
            if hasattr(blocks, name):
                _wrap(blocks, name, functools.partial(self._block, name, count))
        _wrap(importlib.import_module("runtime.model").Model, "__init__", self._model)
        _wrap(importlib.import_module("runtime.optimizer").Optimizer, "step", self._update)
        if muon := sys.modules.get("runtime.muon"):
            _wrap(muon.Muon, "_orthogonalise", self._witness.watch)
        for stage in set(importlib.import_module("stages").STAGES):
            for name, member in list(vars(stage).items()):
                if inspect.isfunction(member):
                    _wrap(stage, name, self._step if name == "step" else self._routine)

    def _model(self, construct: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        construct(model, *args, **kwargs)
        self._buckets = model.buckets
        for share in model.shares:
            self._shares[share.name].append(share)

    def _step(self, step: Callable[..., Any], stage: Any, batch: Any) -> Any:
        self._records.clear()
        tokens = [_fields(batch[index]) for index in range(len(batch))]
        scale = LossScale()
        if scaler := getattr(stage.optimizer, "loss_scale", None):
            scale = LossScale(float(scaler.value), scaler.can_fall(float(scaler.value)))
        self.pause("batch", (tokens, scale))
        result = step(stage, batch)
        self.pause("update", (float(result.loss), float(result.grad_norm)))
        return result

    def _update(self, update: Callable[..., Any], optimizer: Any, loss: Tensor | None) -> Any:
        self.pause("gradients", None if loss is None else float(loss))
        return update(optimizer, loss)

    def _routine(self, routine: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        if args and hasattr(args[0], "targets"):
            self._micro_batch = args[0].index
        return routine(stage, *args, **kwargs)

    def _block(
        self, name: str, count: int, block: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_block or self._micro_batch not in self._watched:
            return block(*args, **kwargs)
        self._in_block = True
        result = block(*args, **kwargs)
        self._in_block = False
        values = (result if isinstance(result, tuple | list) else [result])[:count]
        tensors = [_copy(value) for value in values if isinstance(value, Tensor)]
        self._records[self._micro_batch].append(Record(name, tensors))
        return result


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    inner = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(inner, *args, **kwargs)

    setattr(owner, name, wrapped)


def _copy(tensor: Tensor) -> Tensor:
    dtype = widened(tensor.dtype)
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _fields(micro_batch: Any) -> dict[str, Tensor]:
    """The programs of earlier releases have attributes alone."""
    fields = getattr(micro_batch, "fields", vars(micro_batch))
    return {n: t.to("cpu", copy=True) for n, t in fields.items() if isinstance(t, Tensor)}


def _is_stale(bucket: Any) -> bool:
    """Whether the weights that blocks compute with are not the rounded master weights."""
    if not hasattr(bucket, "masters"):
        return False
    stores = bucket.masters, bucket.owned_weights
    part = importlib.import_module("runtime.stores").Part
    for window in bucket.windows(*stores):
        masters, weights = (part(store, window).read().to("cpu", copy=True) for store in stores)
        if not torch.equal(masters.to(weights.dtype), weights):
            return True
    return False


def _attend_without_dropout(attend: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("dropout", None)
    return attend(*args, **kwargs)


def _describe(error: BaseException) -> Crash | Refusal:
    cause = error.__context__
    if isinstance(error, SystemExit) and type(cause).__name__ == "UsageError":
        return Refusal(**vars(cause))
    frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 0))
    return Crash(f"{type(error).__name__}: {error}", frames[::-1])


def main(argv: Sequence[str]) -> None:
    scratch, out, *flags = argv
    rank = int(os.environ["RANK"])
    script = str(Path(out, "train.py"))
    sys.path[0], sys.argv, sys.dont_write_bytecode = out, [script, *flags], True

    with ExitStack() as stack:
        stacks = stack.enter_context(Path(scratch, messages.stack_file(rank)).open("w"))
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        probe = Probe(Path(scratch))
        results, micro_batches, has_dropout = probe.pause("start", (rank, os.getpid()))
        try:
            probe.attach(results, micro_batches)
            if has_dropout:
                stack.enter_context(dropout.without_dropout(dropout.IN_PROGRAM))
                if attention := sys.modules.get("runtime.attention"):
                    for name in ("forward", "backward"):
                        _wrap(attention, name, _attend_without_dropout)
            runpy.run_path(script, run_name="__main__")
        except (Exception, SystemExit) as error:  # noqa: BLE001 (`check` reports it)
            # The rank stays, or its peers would fail on closed sockets and hide the cause.
            probe.serve(_describe(error))
        probe.pause("end")


if __name__ == "__main__":
    main(sys.argv[1:])
