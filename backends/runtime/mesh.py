"""The ranks as a grid with named axes, and the process groups and links between them."""

import importlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from . import collectives
from .errors import Problem, shared
from .layout import Layout
from .links import Link
from .rendezvous import TIMEOUT, Meeting, join
from .threads import waiting_their_turn

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """A line of ranks, and this rank's place in it. A line of one rank has no group."""

    size: int = 1
    index: int = 0
    group: Any = None


class Holders(NamedTuple):
    """The data-parallel ranks that have the same parameters, and how ZeRO divides them."""

    all: Axis
    zero_group: Axis
    """The neighbours with which this rank shares one copy."""
    zero_replicas: Axis
    """Its counterparts in the other groups."""


class Mesh:
    """This rank's view of the grid. With several ranks, torch.distributed must be initialised.

    Every rank creates every group in the same order, member or not, as NCCL requires.
    """

    def __init__(
        self, layout: Layout, device: torch.device, meeting: Meeting | None = None
    ) -> None:
        self.device = device
        self.meeting = meeting
        self._sizes: dict[str, int] = dict(layout["mesh"])
        self.size = math.prod(self._sizes.values())
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._axes = {name: self._new_axis([name], [range(n)]) for name, n in self._sizes.items()}

        self.data = self["dp"]
        """The ranks with the same weights and other tokens: dp and cp as one line."""
        data = [name for name in self._sizes if name in ("dp", "cp")]
        ranks = range(self["dp"].size * self["cp"].size)
        if self["cp"].size > 1:
            self.data = self._new_axis(data, [ranks]) if self["dp"].size > 1 else self["cp"]

        self.dense = self._new_holders(self.data, data, [ranks], layout["zero_group"])
        _, self.zero_group, self.zero_replicas = self.dense

        self.ep, self.experts = Axis(), self.dense
        """The neighbours along dp that share the experts, and those in `data` with this rank's."""
        if (ep := layout.get("ep", 1)) > 1:
            by_expert = np.reshape(ranks, (-1, ep, self["cp"].size)).swapaxes(0, 1).reshape(ep, -1)
            self.ep, lines = self._new_axis(data, by_expert.T.tolist()), by_expert.tolist()
            group = layout.get("expert_zero_group")
            self.experts = self._new_holders(self._new_axis(data, lines), data, lines, group)

        stages = layout["stages"]
        ties = {tuple(sorted(bucket["stages"])) for stage in stages for bucket in stage["buckets"]}
        self._ties = {tie: self._new_axis(["pp"], [tie]) for tie in sorted(ties) if len(tie) > 1}

        self._peers = sorted(stages[self["pp"].index]["peers"])

    def __getitem__(self, name: str) -> Axis:
        """An axis by name. One that the layout leaves out has a single rank."""
        return self.ep if name == "ep" else self._axes.get(name, Axis())

    def __iter__(self) -> Iterator[str]:
        """The axes of the grid. `ep` is none of them, since it lies within dp."""
        return iter(self._axes)

    def link(self, stage: int, split_over: str | None = None) -> Link:
        """With `split_over`, the ranks along that axis each send a slice of what they all hold."""
        pp, sharers = self["pp"], self[split_over] if split_over else Axis()
        peer = self.rank + (stage - pp.index) * self._stride("pp")
        return Link(peer, pp.group, self.device, sharers.size, sharers.index, sharers.group)

    def across(self, stages: Sequence[int]) -> Axis:
        """This rank and its counterparts on the stages that hold a tied bucket."""
        return self._ties[tuple(sorted(stages))] if len(stages) > 1 else Axis()

    def lines(self) -> dict[Axis, str]:
        """Each line of several ranks that this one is in, named, in an order that all share."""
        data = *self.dense, *self.experts
        named = [(axis, "dp") for axis in data] + [(axis, "pp") for axis in self._ties.values()]
        named += [(self.ep, "ep"), *((axis, name) for name, axis in self._axes.items())]
        return {axis: name for axis, name in named if axis.size > 1}

    def warm_up(self) -> None:
        """Use every group and link once.

        NCCL connects on first use and blocks the host while it does, which could deadlock a
        schedule. Each rank follows one global order: groups, then links by their pair of
        stages. A ring's closing link takes its place in that order like any other.
        """
        probe = torch.zeros(1, device=self.device)
        self.sum(probe)
        for axis in self.lines():
            dist.all_reduce(probe, group=axis.group)
            collectives.all_gather(probe.new_empty(axis.size), probe, axis.group)
        if (cp := self["cp"]).size > 1:
            sent = probe.new_zeros(cp.size)
            collectives.all_to_all(torch.empty_like(sent), sent, cp.group)
            collectives.shift(torch.empty_like(probe), probe, cp.group).wait()
        for link in map(self.link, self._peers):
            link.exchange(send=[probe], receive=[(probe.shape, probe.dtype)])

    def sum(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def max(self, value: int) -> int:
        """The largest of all ranks' values. The host waits, so this belongs between steps."""
        if self.size == 1:
            return value
        tensor = torch.full((1,), value, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
        return int(tensor.item())

    def barrier(self) -> None:
        self.max(0)

    def gather(self, values: Sequence[float]) -> np.ndarray:
        """Every rank's values, a row for each. The host waits."""
        table = np.zeros((self.size, len(values)))
        table[self.rank] = values
        if self.size > 1:
            tensor = torch.from_numpy(table).to(self.device)
            self.sum(tensor)
            table = tensor.cpu().numpy()
        return table

    def broadcast(self, value: T, source: int = 0) -> T:
        """One rank's value, for all. The host waits."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=source)
        return values[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave this block together: if one raises a `Problem`, all raise it.

        The block itself must not communicate, since a rank may drop out anywhere in it.
        """
        error = None
        try:
            yield
        except Problem as raised:
            error = raised
        culprit = self.max(-1 if error is None else self.rank)
        if culprit >= 0:
            error = self.broadcast(error, culprit)
            assert error is not None
            raise shared(error)

    def print(self, message: str) -> None:
        """Print once for the whole job."""
        if self.rank == 0:
            print(message, flush=True)

    def _stride(self, name: str) -> int:
        sizes = list(self._sizes.values())
        return math.prod(sizes[list(self._sizes).index(name) + 1 :])

    def _new_holders(
        self, whole: Axis, names: Sequence[str], lines: Sequence[Sequence[int]], size: int | None
    ) -> Holders:
        """Divide each line into ZeRO groups of `size`. `whole` is this rank's line."""
        if size is None or size >= whole.size:
            return Holders(whole, whole, Axis())
        groups = [line[n : n + size] for line in lines for n in range(0, len(line), size)]
        replicas = [line[n::size] for line in lines for n in range(size)]
        return Holders(whole, self._new_axis(names, groups), self._new_axis(names, replicas))

    def _new_axis(self, names: Sequence[str], groups: Sequence[Sequence[int]]) -> Axis:
        """Group the ranks at these indices on each line; return this rank's group.

        A line runs along one axis, or along several that are next to each other in the grid.
        """
        axis = Axis()
        if len(groups[0]) == 1:
            return axis
        stride, length = self._stride(names[-1]), math.prod(self._sizes[name] for name in names)
        timeout = self.meeting.timeout if self.meeting else TIMEOUT
        for first in range(self.size):
            for indices in groups if first // stride % length == 0 else ():
                ranks = [first + index * stride for index in indices]
                group = dist.new_group(ranks, timeout=timeout)
                if self.rank in ranks:
                    axis = Axis(len(ranks), ranks.index(self.rank), group)
        return axis


@contextmanager
def connect(
    layout: Layout, device: torch.device, hang_minutes: float | None = 30
) -> Iterator[Mesh]:
    """Join the ranks that torchrun started: over NCCL on GPUs, over gloo on the CPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if math.prod(size for _, size in layout["mesh"]) == 1:
        yield Mesh(layout, device)
        return

    # Imported later, as saving does, its default arguments would keep the group's threads alive.
    # One that still holds a tensor when Python exits aborts the process.
    importlib.import_module("torch.distributed.nn.functional")
    with waiting_their_turn() if device.type == "cpu" else nullcontext():
        mesh = Mesh(layout, device, join(device, hang_minutes))
    mesh.warm_up()
    try:
        yield mesh
    except (Problem, SystemExit) as stop:
        # Unless all ranks leave at once, teardown could wait forever.
        if isinstance(stop, SystemExit) or stop.is_shared:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
