"""The time that a rank spends in a step waiting for other ranks.

Over NCCL it is the GPU that waits, not the host, so there the clock is a pair of events on the
stream that computes. They are read after the step, when the host has waited for its loss anyway.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .. import collectives
from .wrapping import wrapped


class _HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def take(self) -> float:
        """The seconds from each odd mark to the next, which are then forgotten."""
        marks, self._marks = self._marks, []
        return sum(end - start for start, end in zip(marks[::2], marks[1::2], strict=True))


class _StreamClock:
    def __init__(self) -> None:
        self._events: list[Any] = []
        self._used = 0

    def mark(self) -> None:
        if self._used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._used].record()
        self._used += 1

    def take(self) -> float:
        events, self._used = self._events[: self._used], 0
        pairs = zip(events[::2], events[1::2], strict=True)
        return sum(start.elapsed_time(end) for start, end in pairs) / 1000


class Waits:
    def __init__(self, device: torch.device) -> None:
        self._clock = _StreamClock() if device.type == "cuda" else _HostClock()
        self._timed_thread: int | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the clock around each way in which a step can wait for another rank."""
        with ExitStack() as stack:
            stack.enter_context(wrapped(dist.Work, "wait", self._time))
            resizing = collectives.ALL_GATHER, collectives.REDUCE_SCATTER
            for name in ("all_reduce", "all_to_all_single", *resizing):
                stack.enter_context(wrapped(dist, name, self._time))
            yield

    def start(self) -> None:
        self._timed_thread = threading.get_ident()

    def stop(self) -> float:
        """The seconds waited since `start`. The device must have finished the step."""
        self._timed_thread = None
        return self._clock.take()

    def _time(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread != self._timed_thread or kwargs.get("async_op"):
            return function(*args, **kwargs)
        self._timed_thread = None  # a blocking collective calls `wait` itself
        self._clock.mark()
        try:
            return function(*args, **kwargs)
        finally:
            self._clock.mark()
            self._timed_thread = thread
