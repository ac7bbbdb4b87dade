"""Stand-ins for CUDA streams and for the offload threads, which fail on a missing wait.

A lane's job runs at once in the caller's thread, since fake tensors work in one thread only.
"""

from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch


class Stream:
    def __init__(self, device=None):
        self.issued = self.finished = 0
        self.starts_after = None

    def record_event(self):
        return self.issued

    def wait_event(self, event):
        self.starts_after = event

    def synchronize(self):
        self.finished = self.issued


class Streams:
    """Knows which thread is running, and on which stream."""

    def __init__(self):
        self.main = self.current = Stream()
        self.in_lane = False

    def issue(self, operator):
        if self.in_lane:
            assert self.current is not self.main, f"streams: {operator} is not on its lane's stream"
            is_ordered = self.current.starts_after == self.main.issued
            assert is_ordered, f"streams: {operator} may overtake the work before it"
        self.current.issued += 1

    @contextmanager
    def standing_in(self, lanes):
        """`lanes` is a program's `runtime.lanes`."""
        functions = {
            "Stream": Stream,
            "current_stream": lambda: self.current,
            "set_stream": partial(setattr, self, "current"),
        }
        with (
            patch.multiple(torch.cuda, **functions),
            patch.object(lanes, "ThreadPoolExecutor", partial(_Thread, self)),
        ):
            yield


class _Thread:
    def __init__(self, streams, count, name, initializer):
        self._streams, self._initializer = streams, initializer
        self._stream = None

    def submit(self, function, *args):
        streams, future = self._streams, Future()
        streams.in_lane, streams.current = True, self._stream or streams.main
        if self._stream is None:
            self._initializer()
        future.set_result(function(*args))
        self._stream, streams.current, streams.in_lane = streams.current, streams.main, False
        is_done = self._stream is streams.main or self._stream.finished == self._stream.issued
        assert is_done, "streams: a page counts as done before its stream is"
        return future

    def shutdown(self, cancel_futures):
        pass
