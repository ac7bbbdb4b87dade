"""Follows a stage's instructions, taking and freeing memory as its emitted code does."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch

from shardwright.ir import muon
from shardwright.ir.extents import GLOO_INBOX, copied_elements, extent
from shardwright.ir.footprint import Storage, footprints
from shardwright.ir.graph import Phase
from shardwright.ir.messages import parcels
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Message,
    Program,
    SavedOp,
    Stage,
    StartExchange,
    SumCopies,
    SumReplicas,
    SumTied,
    Update,
    WaitExchange,
)
from shardwright.ir.strategy import DTYPES, DeviceKind
from shardwright.ir.unroll import unroll
from shardwright.passes.memory.usage import Usage, kind_on

_FP32 = torch.float32.itemsize


@dataclass(eq=False, slots=True)
class _Allocation:
    nbytes: int
    kind: str
    holders: int = 0


Allocations = list[_Allocation | None]
"""None stands for a view of something that is always there."""


def _holder(message: Message) -> Hashable:
    return message.phase, message.cut, message.micro_batch


def _buffers(program: Program, phase: Phase, cut: int) -> list[int]:
    """The bytes of each tensor that a message is received into."""
    return [each.buffer * each.type.dtype.itemsize for each in parcels(program, phase, cut)]


class _Ledger:
    """Counts an allocation for as long as anything holds it."""

    def __init__(self, resting: Usage) -> None:
        self.live = resting._asdict()
        self._held: dict[Hashable, Allocations] = {}
        self._usages: dict[tuple[int, ...], Usage] = {}
        """A steady state repeats a few, which its timeline then shares."""

    def __getitem__(self, holder: Hashable) -> Allocations:
        return self._held.get(holder, [])

    def hold(self, holder: Hashable, allocations: Iterable[_Allocation | None]) -> None:
        """`holder` takes these in place of what it had."""
        taken = list(allocations)
        for allocation in filter(None, taken):
            allocation.holders += 1
            if allocation.holders == 1:
                self.live[allocation.kind] += allocation.nbytes
        if holder in self._held:
            self.release(holder)
        if taken:
            self._held[holder] = taken

    def release(self, holder: Hashable) -> None:
        for allocation in filter(None, self._held.pop(holder, ())):
            allocation.holders -= 1
            if not allocation.holders:
                self.live[allocation.kind] -= allocation.nbytes

    def hand_over(self, holder: Hashable, to: Hashable, kind: str) -> None:
        """What nothing else holds counts as `kind` from now on."""
        for allocation in filter(None, self[holder]):
            if allocation.holders == 1:
                self.live[allocation.kind] -= allocation.nbytes
                self.live[kind] += allocation.nbytes
                allocation.kind = kind
        self.hold(to, [*self[to], *self[holder]])
        self.release(holder)

    def usage(self, kind: str = "activations", temporary: int = 0) -> Usage:
        live = self.live | {kind: self.live[kind] + temporary} if temporary else self.live
        sizes = tuple(live.values())
        return self._usages.get(sizes) or self._usages.setdefault(sizes, Usage(*sizes))


class Walk:
    def __init__(
        self, program: Program, stage: Stage, resting: Usage, page: int, device: DeviceKind
    ) -> None:
        self._program, self._graph, self._stage = program, program.graph, stage
        self._page, self._device = page, device
        self._ledger, self._buffers = _Ledger(resting), cache(partial(_buffers, program))
        self._extents = {bucket.name: extent(self._graph, bucket) for bucket in stage.buckets}
        self._chunks = {chunk: self._graph.calls_in(chunk) for chunk in stage.chunks}
        self._saved: dict[tuple[str | int, int | None], tuple[Storage, ...]] = {}

    def __iter__(self) -> Iterator[tuple[FlatInstruction, Usage]]:
        for instruction in unroll(self._program, self._stage):
            yield instruction, self._run(instruction)

    def _run(self, instruction: FlatInstruction) -> Usage:
        ledger = self._ledger
        match instruction:
            case Compute():
                return self._compute(instruction)
            case StartExchange(peer, sends, receives):
                for message in sends:
                    ledger.hand_over(_holder(message), ("link", peer), "communication")
                for message in receives:
                    sizes = self._buffers(message.phase, message.cut)
                    ledger.hold(_holder(message), [_Allocation(n, "communication") for n in sizes])
            case WaitExchange(peer):
                ledger.release(("link", peer))
            case BucketOp():
                return self._move_bucket(instruction)
            case SavedOp():
                self._move_saved(instruction)
            case SumReplicas() | SumTied() | SumCopies():
                return ledger.usage("communication", _FP32 * self._packed(instruction))
            case Update():
                scratch = (each.scratch for each in muon.rounds(self._graph, self._stage))
                return ledger.usage("communication", muon.DTYPE.itemsize * max(scratch, default=0))
        return ledger.usage()

    def _compute(self, compute: Compute) -> Usage:
        ledger, phase, micro_batch = self._ledger, compute.phase, compute.micro_batch
        assert compute.call is not None
        call = self._graph.calls[compute.call]
        footprint = footprints(self._graph.block_of(call), self._device)[phase]
        is_forward, key = phase == "forward", (call.name, micro_batch)
        calls = self._chunks[call.chunk][:: 1 if is_forward else -1]
        if compute.call == calls[0]:
            # A routine's arguments stay alive until it returns.
            ledger.hand_over(
                (phase, call.chunk - is_forward, micro_batch), "arguments", "activations"
            )
            ledger.hold("x", ledger["arguments"])
        usage = ledger.usage("activations", footprint.rise)

        known = dict(zip(footprint.inputs, ledger["x"], strict=False))
        known |= zip(self._saved.pop(key, ()), ledger[key], strict=True)
        for storage in (*footprint.outputs, *footprint.saved):
            if storage and storage not in known:
                known[storage] = _Allocation(storage.nbytes, "activations")
        ledger.hold("x", [known[storage] if storage else None for storage in footprint.outputs])
        ledger.hold(key, map(known.get, footprint.saved))
        self._saved[key] = footprint.saved

        if compute.call == calls[-1]:
            cut = call.chunk - (not is_forward)
            if cut < self._graph.chunks - 1:
                ledger.hold((phase, cut, micro_batch), ledger["x"])
            ledger.release("x")
            ledger.release("arguments")
        return usage

    def _move_saved(self, move: SavedOp) -> None:
        ledger, key = self._ledger, (move.call, move.micro_batch)

        def copies(holder: Hashable, kind: str) -> Allocations:
            return [each and _Allocation(each.nbytes, kind) for each in ledger[holder]]

        if move.action == "start_offload":
            ledger.hold((*key, "parked"), copies(key, kind_on(move.tier, "activations")))
        elif move.action == "wait_offload":
            ledger.release(key)
        elif move.action == "start_reload":
            ledger.hold(key, copies((*key, "parked"), "activations"))
        else:
            ledger.release((*key, "parked"))

    def _move_bucket(self, move: BucketOp) -> Usage:
        ledger, bucket = self._ledger, self._stage.bucket(str(move.bucket))
        size = self._extents[bucket.name]
        weights, grads = ("weights", bucket.name, None), ("grads", bucket.name, None)

        def whole(dtype: torch.dtype) -> _Allocation:
            """On the CPU it lies in the arena, which is counted all through the step."""
            nbytes = 0 if self._device == "cpu" else size.whole * dtype.itemsize
            return _Allocation(nbytes, "communication")

        match move.action:
            case "start_load" | "start_all_gather":
                if bucket.transient_weights and not ledger[weights]:
                    ledger.hold(weights, [whole(size.dtype)])
            case "release_weights":
                ledger.release(weights)
            case "take_grads":
                ledger.hold(grads, [whole(torch.float32)])
            case "start_all_reduce" | "start_reduce_scatter":
                return self._start_reduction(move, bucket)
            case "wait_all_reduce" | "wait_reduce_scatter" if bucket.optimizer != "none":
                pass
            case "wait_all_reduce" | "wait_reduce_scatter" | "wait_unload":
                ledger.release(grads)
        return ledger.usage()

    def _start_reduction(self, move: BucketOp, bucket: Bucket) -> Usage:
        ledger, size, dtype = self._ledger, self._extents[bucket.name], DTYPES[bucket.reduce]
        grads, usages = ("grads", bucket.name, None), []
        if dtype != torch.float32:
            rounded = size.whole * dtype.itemsize
            usages.append(ledger.usage("communication", rounded))
            ledger.hold(grads, [_Allocation(rounded, "communication")])
        is_gloos = self._device == "cpu" and move.action == "start_reduce_scatter"
        has_inbox = is_gloos and not bucket.reduces_into_sums
        inbox = min(size.whole - size.slice, GLOO_INBOX) if has_inbox else 0
        usages.append(ledger.usage("communication", inbox * dtype.itemsize))
        if is_gloos and bucket.optimizer == "none":
            ledger.release(grads)  # it is done as soon as it has started
        return max(usages, key=lambda usage: usage.device)

    def _packed(self, instruction: SumReplicas | SumTied | SumCopies) -> int:
        """The elements that a sum copies into a message."""
        if isinstance(instruction, SumCopies):
            return max(copied_elements(self._graph, self._stage, instruction.axis))
        return self._page * any(bucket.optimizer != "none" for bucket in self._stage.buckets)
