"""Weights are whole when they are read, and each gradient gets every sum it is owed, once."""

from collections import defaultdict
from collections.abc import Iterator

from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.dispatch import is_dealt_out
from shardwright.ir.graph import Call, Graph, Op, Phase, Region
from shardwright.ir.joined import keys_of, label
from shardwright.ir.program import (
    Bucket,
    BucketOp,
    Compute,
    End,
    Sum,
    SumCopies,
    SumReplicas,
    SumTied,
    WatchGradients,
    has_gradients,
)
from shardwright.ir.text import format_record
from shardwright.ir.types import COPY
from shardwright.ir.verify.program_flat import Fault, FlatStage, error_at
from shardwright.ir.verify.program_lifecycle import BucketState

_READS_GRADIENTS = End | WatchGradients


def verify_buckets(graph: Graph, stages: list[FlatStage]) -> None:
    if not any(stage.stage.buckets for stage in stages):
        return
    for stage in stages:
        _check_contents(graph, stage)
    holders = _holders(graph, stages)
    for stage in stages:
        _Buckets(graph, stage, holders).verify()


def _check_contents(graph: Graph, stage: FlatStage) -> None:
    held: set[str] = set()
    calls = {graph.calls[index].name for index in stage.calls}
    for bucket in stage.stage.buckets:
        place = f"stage {stage.index}, bucket `{bucket.name}`"
        dp = bucket.holders(graph.mesh)
        if bucket.zero not in range(4) or (bucket.zero and dp == 1):
            raise VerificationError(f"{place}: there is no ZeRO {bucket.zero} with dp={dp}")
        group = bucket.group
        if group is not None and not (bucket.zero and 1 < group < dp and dp % group == 0):
            raise VerificationError(f"{place}: it cannot be sliced in groups of {group} of {dp}")
        if bucket.beside is not None and bucket.beside not in calls:
            raise VerificationError(f"{place}: its owner `{bucket.beside}` is no call of the stage")
        if bucket.is_pool and (bucket.transient_weights or bucket.transient_grads):
            raise VerificationError(f"{place}: a pool's weights and gradients must stay whole")
        for name in bucket.parameters:
            if name not in graph.parameters:
                raise VerificationError(f"{place}: `{name}` is not a parameter")
            if is_dealt_out(graph.parameters[name].type) != bucket.experts:
                raise VerificationError(f"{place}: `{name}` would be summed over the wrong ranks")
            if name in held and graph.parameters[name].role != "buffer":
                raise VerificationError(f"{place}: the stage already holds `{name}`")
            held.add(name)
    if missing := _used_parameters(graph, stage) - held:
        raise VerificationError(f"stage {stage.index} uses `{min(missing)}`, which is in no bucket")


def _holders(graph: Graph, stages: list[FlatStage]) -> dict[str, list[int]]:
    """The stages that hold each bucket. They sum flat buffers, so they must agree on the layout."""
    holders = defaultdict(list)
    by_name: dict[str, Bucket] = {}
    by_parameter: dict[str, str] = {}
    for stage in stages:
        for bucket in stage.stage.buckets:
            holders[bucket.name].append(stage.index)
            if by_name.setdefault(bucket.name, bucket) != bucket:
                raise VerificationError(
                    f"bucket `{bucket.name}` is laid out differently on stages "
                    f"{holders[bucket.name][0]} and {stage.index}"
                )
            for name in _trainable(graph, bucket):
                if by_parameter.setdefault(name, bucket.name) != bucket.name:
                    raise VerificationError(
                        f"`{name}` lies in the buckets `{by_parameter[name]}` and `{bucket.name}`, "
                        "so its gradients are never summed"
                    )
    return holders


def _used_parameters(graph: Graph, stage: FlatStage) -> set[str]:
    return {name for index in stage.calls for name in graph.calls[index].weights.values()}


def _trainable(graph: Graph, bucket: Bucket) -> list[str]:
    return [name for name in bucket.parameters if graph.parameters[name].role == "trainable"]


def _nested_ops(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions:
            yield from _nested_ops(inner)


class _Buckets:
    """Follows all the buckets of one stage through its step."""

    def __init__(self, graph: Graph, stage: FlatStage, holders: dict[str, list[int]]) -> None:
        self.graph = graph
        self.stage = stage
        calls = {index: graph.calls[index] for index in stage.calls}
        used = _used_parameters(graph, stage)
        self.states: dict[str | int, BucketState] = {
            bucket.name: BucketState(graph, bucket, idle=used.isdisjoint(bucket.parameters))
            for bucket in stage.stage.buckets
        }
        self.homes = {
            name: state
            for state in self.states.values()
            for name in state.bucket.parameters
            if graph.parameters[name].role != "buffer"
        }
        self.accesses: dict[tuple[Phase, int | None], tuple[list[BucketState], ...]] = {
            (phase, index): self._accesses(call, region)
            for index, call in calls.items()
            for phase, region in graph.block_of(call).phases.items()
        }
        self.owed = self._owed_sums(holders) if graph.trains else {}

    def _accesses(self, call: Call, region: Region) -> tuple[list[BucketState], ...]:
        """The buckets whose weights a phase reads, and those into whose gradients it adds."""
        reads, writes = [], []
        for op in _nested_ops(region):
            if op.kind == "weight" and call.weights[keys_of(op)[0]] in self.homes:
                reads.append(self._home([call.weights[key] for key in keys_of(op)]))
            elif op.kind.startswith("accumulate"):
                name = call.weights[keys_of(op)[0]]
                if self.graph.parameters[name].role != "trainable":
                    raise VerificationError(
                        f"call `{call.name}` accumulates into `{name}`, which is not trainable"
                    )
                writes.append(self.homes[name])
        return list(dict.fromkeys(reads)), list(dict.fromkeys(writes))

    def _home(self, names: list[str]) -> BucketState:
        """The bucket of a parameter, or of several that are read as one."""
        home = self.homes[names[0]]
        held = home.bucket.parameters
        if names[1:] and list(held[held.index(names[0]) :][: len(names)]) != names:
            raise VerificationError(f"`{label(tuple(names))}` do not lie end to end in one bucket")
        return home

    def _owed_sums(self, holders: dict[str, list[int]]) -> dict[Sum, list[BucketState]]:
        """The sums that the step must hold, each with the buckets that it touches."""
        owed: dict[Sum, list[BucketState]] = defaultdict(list)
        for state in self.states.values():
            bucket, stages = state.bucket, tuple(holders[state.bucket.name])
            if len(stages) > 1 and has_gradients(self.graph, bucket) and not state.idle:
                owed[SumTied(bucket.name, stages)].append(state)
            if bucket.group and has_gradients(self.graph, bucket):
                owed[SumReplicas()].append(state)
            for name in _trainable(self.graph, bucket):
                for axis, placement in self.graph.parameters[name].type.placements:
                    if placement is COPY:
                        owed[SumCopies(axis)].append(state)
        return owed

    def verify(self) -> None:
        try:
            for instruction in self.stage.instructions:
                if isinstance(instruction, BucketOp):
                    self.states[instruction.bucket].act(instruction.action)
                elif isinstance(instruction, Compute):
                    self.compute(instruction)
                elif isinstance(instruction, Sum):
                    self.sum(instruction)
                elif isinstance(instruction, _READS_GRADIENTS):
                    self.update()
        except Fault as fault:
            raise error_at(self.stage.index, instruction, fault) from None

    def compute(self, instruction: Compute) -> None:
        reads, writes = self.accesses[instruction.phase, instruction.call]
        for state in reads:
            state.read()
        for state in writes:
            state.accumulate()

    def sum(self, instruction: Sum) -> None:
        if instruction not in self.owed:
            raise Fault(f"this sum is not owed; the stage still owes {self._describe_owed()}")
        for state in self.owed.pop(instruction):
            state.sum()

    def update(self) -> None:
        if self.owed:
            raise Fault(f"the stage still owes {self._describe_owed()}")
        for state in self.states.values():
            state.update()

    def _describe_owed(self) -> str:
        return ", ".join(map(format_record, self.owed)) or "none"
