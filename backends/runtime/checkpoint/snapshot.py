"""The copy in host memory that a background save is written from."""

import weakref
from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from ..stores import Piece

_ALIGNMENT = 64


class Snapshot:
    """Its memory is taken at the start, so a shortage shows early and a save only copies."""

    def __init__(self, pieces: Iterable[Piece], device: torch.device) -> None:
        self._sources, self._device = list(pieces), device
        sizes = [piece.part.nbytes for piece in self._sources]
        starts = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        self.memory = torch.zeros(starts.pop(), dtype=torch.uint8)
        self._copies = [
            self.memory[start : start + size].view(piece.part.store.dtype)
            for piece, size, start in zip(self._sources, sizes, starts, strict=True)
        ]
        if device.type == "cuda" and len(self.memory):
            self._pin()

    def take(self) -> list[Piece]:
        """The pieces as they are now. They stay so until the next call."""
        pairs = list(zip(self._sources, self._copies, strict=True))
        for piece, copy in pairs:
            with piece.part.open("r") as values:
                copy.copy_(values, non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return [piece._replace(flat=copy) for piece, copy in pairs]

    def _pin(self) -> None:
        """In place, since `pin_memory` would round the size up to a power of two."""
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(
            runtime.cudaHostRegister(self.memory.data_ptr(), len(self.memory), 0)
        )
        weakref.finalize(self, _unpin, self.memory).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
