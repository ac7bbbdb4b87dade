"""A bucket's weights: where they rest, and how they become whole for the blocks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .collectives import all_gather
from .flat import Flat
from .heap import resident_zeros
from .mesh import Axis
from .slots import Arena, Slot
from .stores import MemoryStore, Tiers


class BucketWeights:
    """`weights` holds views of the whole buffer while that exists."""

    def __init__(
        self,
        spec: Mapping[str, Any],
        flat: Flat,
        owners: Axis,
        tiers: Tiers,
        arena: Arena,
        dtype: torch.dtype,
        weights: dict[str, Tensor],
    ) -> None:
        self.flat, self.weights = flat, weights
        self._owners, self._tiers = owners, tiers
        self._fetching: Any = None
        self._whole_weights: Tensor | None = None
        self._weight_views: dict[str, Tensor] = {}
        name = "weights", spec["name"]
        self._weight_slot = Slot(arena, name, flat.size, dtype, self._with_views)

        if spec["zero"] == 3 or spec["params"] != "none":
            self.owned_weights = tiers.zeros(spec["params"], flat.length, dtype)
        else:
            self._whole_weights = resident_zeros(flat.size, dtype, tiers.device)
            flat.expose(self.weights, self._whole_weights)
            self.owned_weights = MemoryStore(self._whole_weights[flat.owned])

        # fp32 weights are their own masters, unless they stay on a device that does not step them.
        self.masters = self.owned_weights
        stepped_elsewhere = spec["params"] == "none" and spec["optimizer"] != "none"
        if flat.is_trained and (dtype != torch.float32 or stepped_elsewhere):
            self.masters = tiers.zeros(spec["optimizer"], flat.length)

    def start_load(self) -> None:
        """Bring this rank's slice of the weights to its place in the whole buffer."""
        own = self._take_weights()[self.flat.owned]
        self._fetching = self._tiers.start_load(self.owned_weights, own)

    def start_all_gather(self) -> None:
        """Fetch the other ranks' slices of the weights."""
        if (whole := self._whole_weights) is None:
            whole = self._take_weights()
            with self.owned_weights.open(slice(None), "r") as owned:
                whole[self.flat.owned].copy_(owned)
        group = self._owners.group
        self._fetching = all_gather(whole, whole[self.flat.owned], group, async_op=True)

    def wait_all_gather(self) -> None:
        self._fetching.wait()
        self._fetching = None
        self.weights.update(self._weight_views)

    wait_load = wait_all_gather

    def release_weights(self) -> None:
        self.flat.hide(self.weights)
        self._whole_weights, self._weight_views = None, {}
        self._weight_slot.give_back()

    def round_masters(self) -> None:
        """Set the weights that blocks compute with from the master weights."""
        if self.masters is not self.owned_weights:
            for page in self._tiers.pages(self.masters):
                with self.masters.open(page, "r") as masters:  # two on disk would share a buffer
                    rounded = masters.to(self.owned_weights.dtype, copy=True)
                with self.owned_weights.open(page, "w") as weights:
                    weights.copy_(rounded)

    def _with_views(self, whole: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        views: dict[str, Tensor] = {}
        self.flat.expose(views, whole)
        return whole, views

    def _take_weights(self) -> Tensor:
        self._whole_weights, self._weight_views = self._weight_slot.take()
        return self._whole_weights
