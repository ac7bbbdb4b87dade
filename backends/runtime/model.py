"""What one rank holds of the model: its stage's buckets and buffers."""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .boxes import whole_box
from .buckets import Bucket
from .flat import Share
from .heap import keep_freed_tensors, return_freed_tensors
from .layout import Entry, Layout, is_saved
from .mesh import Axis, Mesh
from .slots import Arena
from .stores import Part, Tiers
from .syncs import sync

if TYPE_CHECKING:
    from .initial import InitialWeights


class Model:
    """Allocates this rank's tensors. They are zero until initialised or loaded."""

    def __init__(self, mesh: Mesh, layout: Layout, offload_path: str | None = None) -> None:
        if mesh.device.type == "cpu" and "tight_heap" in layout:
            (return_freed_tensors if layout["tight_heap"] else keep_freed_tensors)()
        self._mesh = mesh
        self.layout = layout
        self.entries: dict[str, Entry] = layout["parameters"]
        self.tiers = Tiers(mesh.device, layout["staging"], offload_path)
        stage = layout["stages"][mesh["pp"].index]
        specs, arena = stage["buckets"], Arena(mesh.device, stage.get("slots"))

        used = dict.fromkeys(name for spec in specs for name in spec["tensors"].values())
        buffers = {
            name: self._zeros(name, mesh.device)
            for name in used
            if self.entries[name]["role"] == "buffer"
        }
        unowned = _unowned(layout) if mesh.rank == 0 else []
        whole = [*buffers.items(), *((n, self._zeros(n, torch.device("cpu"))) for n in unowned)]

        self._by_name: dict[str, Bucket] = {}
        for spec in specs:
            first = self._by_name.get(spec["beside"])
            bucket = Bucket(mesh, self.tiers, spec, self.entries, buffers, first, arena)
            self._by_name[bucket.name] = bucket
        self.buckets = list(self._by_name.values())
        self.pools = [self.bucket(spec["name"]) for spec in specs if spec.get("serves")]
        """The buckets that hold the vectors of several calls."""
        for spec in specs:
            for call in spec.get("serves", ()):
                self.bucket(spec["name"]).serve(self.bucket(call))
        self.shares = [share for bucket in self.buckets for share in bucket.shares]
        self.shares += [
            Share(n, self.entries[n], [whole_box(t.shape)], Part.of(t)) for n, t in whole
        ]

    def bucket(self, name: str) -> Bucket:
        return self._by_name[name]

    def initialise(
        self, initial: "InitialWeights", *, resuming: bool = False, restored: Container[str] = ()
    ) -> None:
        """Read this rank's starting values, less those `restored` or, when resuming, all saved."""
        for share in self.shares:
            if not (share.name in restored or (resuming and is_saved(share.entry))):
                with share.weights.open("rw") as weights:
                    initial.fill(share.name, share.entry, share.boxes, weights)
        for bucket in self.buckets:
            bucket.round_masters()

    def sum_replicas(self) -> None:
        """Sum each slice of the gradients over the ZeRO groups."""
        for bucket in self.buckets:
            self._sum_bucket(bucket, bucket.replicas)

    def sum_tied(self, bucket: Bucket) -> None:
        """Sum a bucket's gradients over the stages that hold it."""
        self._sum_bucket(bucket, bucket.stages)

    def sum_copies(self, axis: str) -> None:
        """Sum over `axis` the gradients of which each rank has computed a part, in one message."""
        parts = [s.grads for s in self.shares if s.grads and axis in s.entry["copies"]]
        if parts and self._mesh[axis].size > 1:
            self._sum_through_device(parts, self._mesh[axis])

    def zero_grads(self) -> None:
        for bucket in self.buckets:
            bucket.zero_grads()

    def close(self) -> None:
        self.tiers.close()

    def _sum_bucket(self, bucket: Bucket, axis: Axis) -> None:
        if (sums := bucket.owned_grads) is None or axis.size == 1:
            return
        for window in bucket.windows(sums):
            if sums.offloaded:
                self._sum_through_device([Part(sums, window)], axis)
            else:
                with sums.open(window, "rw") as values:
                    dist.all_reduce(values, group=axis.group)

    def _sum_through_device(self, parts: Sequence[Part], axis: Axis) -> None:
        lengths = [part.span.stop - part.span.start for part in parts]
        packed = torch.empty(sum(lengths), device=self._mesh.device)
        pairs = list(zip(parts, packed.split(lengths), strict=True))
        for part, piece in pairs:
            with part.open("r") as values, _crossing(part):
                piece.copy_(values)
        dist.all_reduce(packed, group=axis.group)
        for part, piece in pairs:
            with part.open("w") as values, _crossing(part):
                values.copy_(piece)

    def _zeros(self, name: str, device: torch.device) -> torch.Tensor:
        entry = self.entries[name]
        dtype = getattr(torch, entry["dtype"])
        is_master = entry["role"] != "buffer" and dtype.is_floating_point
        return torch.zeros(
            entry["shape"], dtype=torch.float32 if is_master else dtype, device=device
        )


def _crossing(part: Part) -> AbstractContextManager[None]:
    return sync("host optimizer") if part.store.offloaded else nullcontext()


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
