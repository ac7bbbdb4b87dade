"""The Program: what each pipeline stage does in one training step.

All ranks of a stage share its instructions. Loops over layers stay rolled, so that neither the
passes nor the emitted code grow with depth; `ir.unroll` gives the flat list that analyses read.
"""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, get_args

import torch

from shardwright.ir.graph import Graph, Phase, Region
from shardwright.ir.strategy import EXPERT_DP, Mesh, Precision, Tier
from shardwright.ir.types import TensorType

WeightAction = Literal[
    "start_load", "wait_load", "start_all_gather", "wait_all_gather", "release_weights"
]
GradientAction = Literal[
    "take_grads",
    "start_all_reduce",
    "wait_all_reduce",
    "start_reduce_scatter",
    "wait_reduce_scatter",
    "start_unload",
    "wait_unload",
]
Action = Literal[WeightAction, GradientAction]
WEIGHT_ACTIONS = frozenset(get_args(WeightAction))
SavedAction = Literal["start_offload", "wait_offload", "start_reload", "wait_reload"]


@dataclass(frozen=True)
class Bucket:
    """Parameters that lie in one flat buffer and are gathered and reduced together.

    Every call owns one bucket, which has the call's name, and one more, `call/label`, for each
    lower ZeRO stage or other dtype among its parameters, unless the stage's pool takes those.
    Frozen parameters share no bucket with trained ones.
    Parameters that several calls use lie in buckets of their own, laid out alike on every stage
    that holds them.

    From ZeRO 1 a rank updates only its slice. Whole weights and gradients either stay on the
    device and move once in a step, or are transient: they exist only around each use.
    """

    name: str
    parameters: tuple[str, ...]
    zero: int = 0
    beside: str | None = None
    """The call that owns it, unless it is that call's first bucket."""
    group: int | None = None
    """The ranks among which it is sliced, where they are fewer than those that hold it."""
    params: Tier = "none"
    """Where the weights wait between uses."""
    optimizer: Tier = "none"
    """Where the gradient sums, the master weights and the moments live."""
    reduce: Precision = "fp32"
    is_pool: bool = False
    """Whether it holds vectors of several calls, which stay whole and so can move together."""
    experts: bool = False
    """Whether it holds a rank's share of experts, which one in `ep` data-parallel ranks has."""

    def axis(self, mesh: Mesh) -> str:
        """That of the ranks which hold it: its gradients are summed over these."""
        return EXPERT_DP if self.experts else mesh.data_axis

    def holders(self, mesh: Mesh) -> int:
        return mesh.size(self.axis(mesh))

    @property
    def transient_weights(self) -> bool:
        return self.zero == 3 or self.params != "none"

    @property
    def transient_grads(self) -> bool:
        return self.zero >= 2 or self.optimizer != "none"

    @property
    def reduces_into_sums(self) -> bool:
        """Whether a reduce-scatter over gloo adds straight into the owned gradient sums."""
        return self.zero >= 2 and self.optimizer == "none" and self.reduce == "fp32"


@dataclass(frozen=True)
class Compute:
    """Run one phase of a call. In a routine, the sweep and the `Run` supply the other fields."""

    phase: Phase
    call: int | None = None
    micro_batch: int | None = None


@dataclass(frozen=True)
class BucketOp:
    """One step in the life of a bucket's weights or gradients.

    Collectives run over the data-parallel axis. A load brings the rank's slice of the weights to
    the device, and an unload adds its slice of the gradients to their offloaded sum.
    """

    action: Action
    bucket: str | int
    """A name or, in a sweep, an offset from the current call to the call that owns the bucket.

    An offset is skipped where it leaves the chunk or the owner has no use for the action.
    """
    when: Literal["always", "first", "last"] = "always"
    """The micro-batches for which a routine runs it."""
    zero: tuple[int, ...] = ()
    """Where ZeRO stages are mixed, an offset means only the owner's buckets at these."""


@dataclass(frozen=True)
class SavedOp:
    """Move what a call's forward saved off the device, or back for the backward."""

    action: SavedAction
    call: str | int
    """A name or, in a sweep, an offset from the current call.

    An offset is skipped outside the chunk, at the loss, and at a call that saves nothing.
    """
    tier: Tier = "cpu"
    micro_batch: int | None = None
    """In a routine, the `Run` supplies it."""


Move = BucketOp | SavedOp


@dataclass(frozen=True)
class Sweep:
    """Run `body` for each of some consecutive calls, rising or falling."""

    calls: range
    body: tuple[Compute | Move, ...]


@dataclass(frozen=True)
class Routine:
    """One phase of one chunk of the model, for any micro-batch."""

    phase: Phase
    chunk: int
    body: tuple[Sweep | Move, ...]


@dataclass(frozen=True)
class Run:
    phase: Phase
    chunk: int
    micro_batch: int


@dataclass(frozen=True)
class Message:
    """The activations (forward) or gradients (backward) at the cut after chunk `cut`."""

    phase: Phase
    cut: int
    micro_batch: int


@dataclass(frozen=True)
class StartExchange:
    """Issue one batch of sends and receives, which the stage `peer` mirrors."""

    peer: int
    sends: tuple[Message, ...] = ()
    receives: tuple[Message, ...] = ()


@dataclass(frozen=True)
class WaitExchange:
    """Wait for the one batch in flight with `peer`, and all-gather what came in slices."""

    peer: int


@dataclass(frozen=True)
class SumReplicas:
    """All-reduce each slice of the gradients over the ZeRO groups, which have one each."""


@dataclass(frozen=True)
class SumCopies:
    """All-reduce over `axis` the gradients of the stage's parameters that are `COPY` on it."""

    axis: str


@dataclass(frozen=True)
class SumTied:
    """All-reduce a bucket's gradients over the stages that hold it."""

    bucket: str
    stages: tuple[int, ...]


@dataclass(frozen=True)
class StopAtNan:
    """All ranks agree on the first check that has failed in this step, and stop if there is one."""


@dataclass(frozen=True)
class WatchGradients:
    """Measure the summed gradients of these modules' parameters."""

    modules: tuple[str, ...]


@dataclass(frozen=True)
class Update:
    """All-reduce the loss and the gradient norm over all ranks, clip, and step the optimizer."""


@dataclass(frozen=True)
class ReturnLoss:
    """Ends the step of a forward-only program, with this rank's summed loss."""


Sum = SumReplicas | SumCopies | SumTied
Probe = StopAtNan | WatchGradients
End = Update | ReturnLoss
Instruction = Run | Sweep | BucketOp | StartExchange | WaitExchange | Sum | Probe | End
FlatInstruction = Compute | Move | StartExchange | WaitExchange | Sum | Probe | End


@dataclass(frozen=True)
class Stage:
    routines: tuple[Routine, ...]
    step: tuple[Instruction, ...]
    buckets: tuple[Bucket, ...] = ()
    """Those of the stage's calls in their order, then the others. Empty before the zero pass."""

    @property
    def chunks(self) -> list[int]:
        return sorted({routine.chunk for routine in self.routines})

    def bucket(self, name: str) -> Bucket:
        return self._by_name[name]

    def buckets_of(self, call: str) -> list[Bucket]:
        """Those that a call owns."""
        return self._by_owner[call]

    @cached_property
    def _by_name(self) -> dict[str, Bucket]:
        return {bucket.name: bucket for bucket in self.buckets}

    @cached_property
    def _by_owner(self) -> dict[str, list[Bucket]]:
        owned: dict[str, list[Bucket]] = {}
        for bucket in self.buckets:
            owned.setdefault(bucket.beside or bucket.name, []).append(bucket)
        return owned


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    micro_batches: int
    stages: tuple[Stage, ...]
    evaluation: "Program | None" = None
    """A forward-only program that runs between steps, on the same buckets."""
    split_messages: str | None = None
    """The axis whose ranks each send a slice of a tensor that they all hold; see `ir.messages`."""

    def samples(self, micro_batch: int) -> int:
        """Of a step, on all ranks."""
        return micro_batch * self.micro_batches * self.graph.mesh.size("dp")

    @property
    def end(self) -> End:
        """The last instruction of each stage."""
        return Update() if self.graph.trains else ReturnLoss()


def message_types(graph: Graph, phase: Phase, cut: int) -> tuple[TensorType, ...]:
    """The tensors in a message. A cut that no gradient crosses has no backward message."""
    block = graph.block_of(graph.calls[graph.calls_in(cut)[-1]])
    backward = block.phases.get("backward", Region())
    values = block.forward.outputs if phase == "forward" else backward.inputs
    return tuple(value.type for value in values)


def has_gradients(graph: Graph, bucket: Bucket) -> bool:
    return any(graph.parameters[name].role == "trainable" for name in bucket.parameters)


def applies(graph: Graph, action: Action, bucket: Bucket) -> bool:
    """Whether `action` has anything to move in `bucket`."""
    if action in WEIGHT_ACTIONS:
        return any(graph.parameters[name].role != "buffer" for name in bucket.parameters)
    return has_gradients(graph, bucket)


def scales_loss(graph: Graph) -> bool:
    """Whether gradients are so narrow in range that the backward starts from a scaled loss."""
    weights = (p for p in graph.parameters.values() if p.role != "buffer")
    return any(parameter.type.dtype == torch.float16 for parameter in weights)


def __getattr__(name: str) -> Any:
    """Release 0.1.0 has these in this module. `ir.unroll` imports it, so they are found late."""
    if name in ("target", "touched", "unroll"):
        return getattr(import_module("shardwright.ir.unroll"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
