"""What one rank holds of the model: its stage's buckets and buffers."""

import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .boxes import whole_box
from .buckets import Bucket, Share
from .layout import Entry, Layout, is_saved
from .mesh import Mesh

if TYPE_CHECKING:
    from .initial import InitialWeights


class Model:
    """Allocates this rank's tensors. They are zero until initialised or loaded."""

    def __init__(self, mesh: Mesh, layout: Layout) -> None:
        self._mesh = mesh
        self.entries: dict[str, Entry] = layout["parameters"]
        specs = layout["stages"][mesh["pp"].index]["buckets"]

        used = dict.fromkeys(name for spec in specs for name in spec["tensors"].values())
        whole = [
            self._whole(name, mesh.device)
            for name in used
            if self.entries[name]["role"] == "buffer"
        ]
        buffers = {share.name: share.weights.view(share.entry["shape"]) for share in whole}
        if mesh.rank == 0:
            whole += [self._whole(name, torch.device("cpu")) for name in _unowned(layout)]

        self.buckets = [Bucket(mesh, spec, self.entries, buffers) for spec in specs]
        self.shares = [share for bucket in self.buckets for share in bucket.shares] + whole
        self._by_name = {bucket.name: bucket for bucket in self.buckets}

    def bucket(self, name: str) -> Bucket:
        return self._by_name[name]

    def initialise(self, initial: "InitialWeights", *, resuming: bool = False) -> None:
        """Read this rank's starting values; when resuming, only those that no checkpoint has."""
        for share in self.shares:
            if not (resuming and is_saved(share.entry)):
                for box in share.boxes:
                    values = initial.read(share.name, share.entry, box.offsets, box.sizes)
                    box.view(share.weights).copy_(values)

    def sum_copies(self, axis: str) -> None:
        """Sum over `axis` the gradients of which each rank has computed a part, in one message."""
        grads = [
            share.grads
            for share in self.shares
            if share.grads is not None and axis in share.entry["copies"]
        ]
        if grads and self._mesh[axis].size > 1:
            packed = torch.cat(grads)
            dist.all_reduce(packed, group=self._mesh[axis].group)
            torch._foreach_copy_(grads, packed.split([grad.numel() for grad in grads]))

    def sum_tied(self, bucket: Bucket) -> None:
        """Sum a bucket's gradients over the stages that hold it."""
        if bucket.owned_grads is not None and bucket.stages.size > 1:
            dist.all_reduce(bucket.owned_grads, group=bucket.stages.group)

    def zero_grads(self) -> None:
        for bucket in self.buckets:
            bucket.zero_grads()

    def _whole(self, name: str, device: torch.device) -> Share:
        entry = self.entries[name]
        dtype = getattr(torch, entry["dtype"])
        flat = torch.zeros(math.prod(entry["shape"]), dtype=dtype, device=device)
        return Share(name, entry, [whole_box(entry["shape"])], flat)


def _unowned(layout: Layout) -> list[str]:
    """Tensors of the state dict that no stage uses, or that are empty. A checkpoint needs them."""
    used = {
        name
        for stage in layout["stages"]
        for bucket in stage["buckets"]
        for name in bucket["tensors"].values()
    }
    return [
        name
        for name, entry in layout["parameters"].items()
        if is_saved(entry) and (name not in used or 0 in entry["shape"])
    ]
