"""Parameters in flat buffers, and ZeRO and offload as operations on those buffers.

From ZeRO 1 a rank updates only its slice. Whole tensors stay on the device unless transient:

| what      | transient at              | and then whole                                  |
|-----------|---------------------------|-------------------------------------------------|
| weights   | ZeRO 3, or offloaded      | from the load or gather to `release_weights`    |
| gradients | ZeRO 2 or 3, or offloaded | from `take_grads` to the reduction or unload    |
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .boxes import Box
from .bucket_gradients import BucketGradients
from .bucket_weights import BucketWeights
from .each import Each
from .flat import Flat, Share
from .gradients import Gradients
from .layout import Entry
from .mesh import Axis, Mesh
from .slots import Arena
from .stores import Part, Store, Tiers


class Bucket(BucketWeights, BucketGradients):
    """Parameters that are gathered and reduced together over the data-parallel axis.

    Blocks read `weights` and add to `grads`; both hold views of the flat buffers while those
    exist. Every `start_` needs its `wait_`, and nothing may touch the buffer between the two.
    """

    def __init__(
        self,
        mesh: Mesh,
        tiers: Tiers,
        spec: Mapping[str, Any],
        entries: Mapping[str, Entry],
        buffers: Mapping[str, Tensor],
        first: "Bucket | None" = None,
        arena: Arena | None = None,
    ) -> None:
        """`first` is the first bucket of the same call. Its views include this one's."""
        self.name: str = spec["name"]
        self.scalars: dict[str, Any] = spec["scalars"]
        self.stages = mesh.across(spec["stages"])
        self._holders = mesh.experts if spec.get("experts") else mesh.dense
        self.replicas = self._holders.zero_replicas if spec["zero"] else Axis()
        self.others: dict[str, Bucket] = {}
        """The call's buckets of a lower ZeRO stage or another dtype, by the end of their names."""
        if first:
            first.others[self.name.rpartition("/")[2]] = self

        weights, grads = (first.weights, first.grads) if first else ({}, Gradients())
        weights |= {key: buffers[n] for key, n in spec["tensors"].items() if n in buffers}
        tensors = {key: name for key, name in spec["tensors"].items() if name not in buffers}
        [dtype] = {entries[name]["dtype"] for name in tensors.values()} or {"float32"}
        places = {axis: (mesh[axis].index, mesh[axis].size) for axis in (*mesh, "ep")}
        owners = self._holders.zero_group if spec["zero"] else Axis()
        flat = Flat(tensors, entries, places, owners, spec.get("joined"))
        common = spec, flat, owners, tiers, arena or Arena(tiers.device)
        BucketWeights.__init__(self, *common, getattr(torch, dtype), weights)
        BucketGradients.__init__(self, *common, self._holders.all, grads)
        self.shares = [
            self._share(mesh, name, entries[name], boxes, span)
            for name, boxes, span in self.flat.parts(tiers.page)
        ]

    @property
    def each(self) -> Each:
        """This bucket and the call's others."""
        return Each([self, *self.others.values()])

    @property
    def owners(self) -> Axis:
        """The data-parallel ranks that each own a slice."""
        return self._owners

    @property
    def copies(self) -> Axis:
        """Those that own the same slice as this one."""
        return self.replicas if self.zero else self._dp

    def serve(self, call: "Bucket") -> None:
        """Show a call its vectors in this pool, whose keys are `call:key`."""
        prefix = f"{call.name}:"
        for key, view in self.weights.items():
            if key.startswith(prefix):
                call.weights[key.removeprefix(prefix)] = view
        if self._whole_grads is not None:
            call.grads.attach(self._whole_grads, prefix)

    def windows(self, *stores: Store) -> list[slice]:
        """The pieces in which to go through stores together: pages, if any is offloaded."""
        if any(store.offloaded for store in stores):
            return self._tiers.pages(stores[0])
        return [slice(0, self.flat.length)]

    def _share(self, mesh: Mesh, name: str, entry: Entry, boxes: list[Box], span: slice) -> Share:
        grads = self.owned_grads if entry["role"] == "trainable" else None
        cut_along = {"pp", "dp", "cp", *entry["shards"]}
        others = (mesh[axis] for axis in mesh if axis not in cut_along)
        return Share(
            name,
            entry,
            boxes,
            weights=Part(self.masters, span),
            grads=None if grads is None else Part(grads, span),
            replicas=(self.stages, self.replicas if self.zero else self._holders.all, *others),
        )
