"""What each instruction asks of a rank, in seconds. A routine is priced once, not for each run."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shardwright.ir import tiers
from shardwright.ir.extents import extent
from shardwright.ir.graph import Phase, Region
from shardwright.ir.operators import COLLECTIVES
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    FlatInstruction,
    Instruction,
    Move,
    Program,
    Run,
    SavedOp,
    Stage,
    StartExchange,
    StopAtNan,
    SumCopies,
    SumReplicas,
    SumTied,
    Update,
    WaitExchange,
    has_gradients,
)
from shardwright.ir.strategy import DeviceKind
from shardwright.ir.transfers import Transfers, likeness, with_arrivals
from shardwright.ir.unroll import place_of, unroll
from shardwright.passes.timing.muon import orthogonalising
from shardwright.passes.timing.network import Network
from shardwright.passes.timing.operators import Work, region_work, waiting_for

_FP32 = 4
OFFLOAD = "offload"
"""Stands for an axis where a transfer goes to the host or the disk."""


class Start(NamedTuple):
    """A transfer that queues on its lane and runs beside the compute."""

    move: Move
    name: Hashable
    lane: str
    seconds: float


class Await(NamedTuple):
    name: Hashable
    axis: str


class Post(NamedTuple):
    """An exchange, which begins when the peer has posted its own."""

    peer: int
    seconds: float


class Meet(NamedTuple):
    """Wait until all these stages have come."""

    name: str
    stages: int


Task = Work | Start | Await | Post | Meet | WaitExchange


class Pricing:
    def __init__(self, program: Program, network: Network, device: DeviceKind, moments: int):
        self._program, self._graph = program, program.graph
        self._network, self._rates = network, network.rates
        self._device, self._moments = device, moments
        self._work = cache(self._block_work)
        self._transfers = Transfers(program)

    def of_stage(self, index: int) -> list[list[Task]]:
        """The tasks of each instruction of the stage's step."""
        stage, last = self._program.stages[index], self._program.micro_batches - 1
        known: dict[Hashable, list[Task]] = {}
        tasks = []
        for item in with_arrivals(stage.step):
            key = likeness(item)
            if isinstance(item, Run):
                key = item.phase, item.chunk, item.micro_batch == 0, item.micro_batch == last
            if key not in known:
                known[key] = _merged(self._of_instruction(index, item))
            tasks.append(known[key])
        return tasks

    def _of_instruction(self, index: int, item: Instruction) -> Iterator[Task]:
        stage = self._program.stages[index]
        runs = (item.phase, item.chunk) if isinstance(item, Run) else None
        routines = tuple(r for r in stage.routines if (r.phase, r.chunk) == runs)
        for flat in unroll(self._program, replace(stage, routines=routines, step=(item,))):
            yield from self._of_flat(index, flat)

    def _of_flat(self, index: int, item: FlatInstruction) -> Iterator[Task]:
        stage, network = self._program.stages[index], self._network
        match item:
            case Compute(phase, int(call)):
                yield self._work(self._graph.calls[call].block, phase)
            case BucketOp() | SavedOp():
                yield from self._of_move(index, item)
            case StartExchange(peer):
                nbytes = Counter[str]()
                for each in self._transfers.of(index, item):
                    nbytes[each.kind] += each.nbytes
                yield Post(peer, network.between((index, peer), max(nbytes.values())))
            case WaitExchange():
                yield item
                yield self._waiting(index, item)
            case SumTied(bucket, stages):
                yield Meet(f"sum {bucket}", len(stages))
                yield self._waiting(index, item)
            case SumReplicas() | SumCopies() | StopAtNan():
                yield self._waiting(index, item)
            case Update():
                yield Meet("update", len(self._program.stages))
                yield self._waiting(index, item)
                yield orthogonalising(self._graph, stage, network)
                yield from map(self._update, self._trained(stage))

    def _of_move(self, index: int, move: Move) -> Iterator[Task]:
        stage = self._program.stages[index]
        verb, _, what = move.action.partition("_")
        name, axis = (what, place_of(move)), "dp" if what in COLLECTIVES else OFFLOAD
        if verb == "wait":
            yield Await(name, axis)
        elif verb == "start":
            lane, seconds = self._transfer(index, move, what)
            yield Work(self._around(stage, move))
            # On the CPU, a transfer takes the cores that would compute.
            is_beside = self._device == "cuda"
            yield Start(move, name, lane, seconds) if is_beside else Work(0.0, {axis: seconds})

    def _around(self, stage: Stage, move: Move) -> float:
        """What ZeRO's transient buffers cost: copying a slice into one, or adding one up."""
        if isinstance(move, SavedOp):
            return 0.0
        bucket, rates = stage.bucket(str(move.bucket)), self._rates
        size = extent(self._graph, bucket)
        if move.action == "start_all_gather" and bucket.zero == 3 and bucket.params == "none":
            return rates.moving(2 * size.slice * size.dtype.itemsize, "memory")
        if move.action == "start_reduce_scatter" and bucket.zero > 1 and bucket.optimizer == "none":
            return rates.moving(3 * size.slice * _FP32, "memory")
        return 0.0

    def _transfer(self, index: int, move: Move, what: str) -> tuple[str, float]:
        stage, network = self._program.stages[index], self._network
        if move.action in tiers.STARTS:
            lane = "out" if what in ("offload", "unload") else "in"
            return lane, network.to_tier(*tiers.moved(self._graph, stage, move, self._device))
        transfers = self._transfers.of(index, move)
        hidden = sum(map(network.hideable, transfers)) if network.takes_cores else 0.0
        return "dp", sum(map(network.seconds, transfers)) - hidden

    def _waiting(self, index: int, item: FlatInstruction) -> Work:
        """For an instruction's collectives, one after another."""
        return waiting_for(self._transfers.of(index, item), self._network)

    def _update(self, bucket: Bucket) -> Work:
        size, network = extent(self._graph, bucket), self._network
        weights, state = tiers.weight_bytes(size), tiers.update_bytes(size, self._moments)
        narrowing = weights + size.slice * _FP32 if size.dtype.itemsize < _FP32 else 0
        stored = network.to_tier(bucket.params, weights) if bucket.params != "none" else 0.0
        if bucket.optimizer == "none":
            unscaled = _FP32 * size.slice  # which the fused kernels write back
            return Work(
                self._rates.moving(state + narrowing + unscaled, "memory"), {OFFLOAD: stored}
            )
        stepping = self._rates.moving((state + narrowing) * network.ranks_per_node, "host_memory")
        paging = network.on_disk(state) if bucket.optimizer == "nvme" else 0.0
        return Work(stepping, {OFFLOAD: paging + (stored or network.to_tier("cpu", weights))})

    def _trained(self, stage: Stage) -> list[Bucket]:
        return [bucket for bucket in stage.buckets if has_gradients(self._graph, bucket)]

    def _block_work(self, block: str, phase: Phase) -> Work:
        work = region_work(self._graph.blocks[block].phases.get(phase, Region()), self._network)
        # The longest of many delays with an exponential tail grows as the log of their number.
        slowest = 1 + self._rates.hardware.stragglers * math.log2(self._graph.mesh.world_size)
        return work.times(slowest)


def _merged(tasks: Iterable[Task]) -> list[Task]:
    """Work with nothing between is one task, so that a run's cost does not grow with its layers."""
    merged: list[Task] = []
    for task in tasks:
        if isinstance(task, Work) and merged and isinstance(before := merged[-1], Work):
            merged[-1] = before.then(task)
        else:
            merged.append(task)
    return merged
