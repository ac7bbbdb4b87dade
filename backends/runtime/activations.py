"""What one micro-batch's forwards have saved, for stages that offload it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .data import MicroBatch
from .lanes import Transfer, wait_all
from .stores import Store, Tiers


@dataclass(frozen=True)
class _View:
    """A tensor without its memory."""

    storage: int
    dtype: torch.dtype
    layout: tuple[Any, ...]

    def of(self, memories: list[Tensor]) -> Tensor:
        memory = memories[self.storage]
        return memory.new_empty(0, dtype=self.dtype).set_(memory.untyped_storage(), *self.layout)


@dataclass
class _Parked:
    views: Any = None
    stores: list[Store] = field(default_factory=list)
    memories: list[Tensor] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)


class Activations(dict[int | str, Any]):
    """Each call's tuple of saved tensors. It is absent from `start_offload` to `wait_reload`.

    Whole storages move, so views of one tensor move once and come back with their strides.
    """

    def __init__(self, tiers: Tiers, tier: str) -> None:
        self._tiers, self._tier = tiers, tier
        self._parked: dict[int | str, _Parked] = {}

    def start_offload(self, call: int | str, batch: MicroBatch) -> None:
        numbers: dict[UntypedStorage, int] = {}
        staying = {tensor.untyped_storage() for tensor in batch.fields.values()}

        def describe(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or not tensor.ndim:  # seeds may be on the host
                return tensor
            if tensor.untyped_storage() in staying:
                return tensor
            if tensor.device.type != self._tiers.device.type:  # as the experts' counts are
                return tensor
            number = numbers.setdefault(tensor.untyped_storage(), len(numbers))
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return _View(number, tensor.dtype, layout)

        parked = self._parked[call] = _Parked(_map(describe, self.pop(call)))
        for storage in numbers:
            memory = self._bytes(0).set_(storage)
            parked.stores.append(self._tiers.empty(self._tier, len(memory), torch.uint8))
            parked.transfers.append(self._tiers.start_save(parked.stores[-1], memory))

    def wait_offload(self, call: int | str) -> None:
        wait_all(self._parked[call].transfers)

    def start_reload(self, call: int | str) -> None:
        parked = self._parked[call]
        parked.memories = [self._bytes(store.size) for store in parked.stores]
        parked.transfers = list(map(self._tiers.start_load, parked.stores, parked.memories))

    def wait_reload(self, call: int | str) -> None:
        parked = self._parked.pop(call)
        wait_all(parked.transfers)
        for store in parked.stores:
            store.discard()
        self[call] = _map(
            lambda item: item.of(parked.memories) if isinstance(item, _View) else item, parked.views
        )

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._tiers.device)


def _map(function: Callable[[Any], Any], saved: Any) -> Any:
    if isinstance(saved, tuple | list):
        return tuple(_map(function, item) for item in saved)
    return function(saved)
