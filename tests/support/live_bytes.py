"""Measuring the bytes of the tensors that are alive."""

import threading
import weakref

import torch

from shardwright.ir.torch_internals import TorchDispatchMode


class LiveBytes(TorchDispatchMode):
    """`with LiveBytes() as live:` counts each storage that an operator makes, until it is freed.

    Storages from before the block are left out unless they are passed to `track`, and so are
    those that torch did not allocate, such as a memory map's. Only this thread's operators count.
    """

    def __init__(self):
        super().__init__()
        self.current = self.peak = 0
        self._sizes = {}
        self._lock = threading.RLock()  # a transport's thread may drop the last reference

    def reset_peak(self):
        self.peak = self.current

    def track(self, *tensors):
        for storage in _storages(tensors):
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._forget, id(storage)).atexit = False
            with self._lock:
                self.current += storage.nbytes() - self._sizes.get(id(storage), 0)
                self._sizes[id(storage)] = storage.nbytes()
                self.peak = max(self.peak, self.current)

    def _forget(self, key):
        with self._lock:
            self.current -= self._sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages([args, list((kwargs or {}).values())])}
        for tensor in _tensors(result):
            key = id(tensor.untyped_storage())
            # torch.tensor() fills a storage first, and hands it to this operator.
            is_literal = func is torch.ops.aten.lift_fresh.default
            if key not in given or key in self._sizes or is_literal:
                self.track(tensor)
        return result


def _tensors(item):
    if isinstance(item, torch.Tensor) and not item.is_meta:
        yield item
    elif isinstance(item, list | tuple):
        for inner in item:
            yield from _tensors(inner)


def _storages(item):
    return [tensor.untyped_storage() for tensor in _tensors(item)]
