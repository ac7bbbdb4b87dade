"""A stage's methods: one phase of one chunk, with a loop over its layers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby

from shardwright.backends.pytorch import blocks
from shardwright.backends.pytorch.ranges import describe_calls, membership, range_text
from shardwright.backends.pytorch.source import Lines
from shardwright.ir.graph import CONSTANTS, Graph, Phase
from shardwright.ir.program import (
    Action,
    BucketOp,
    Compute,
    Program,
    Routine,
    Stage,
    Sweep,
    target,
    touched,
)

_USE: dict[str, Action] = {"w": "start_all_gather", "dw": "take_grads"}


class Routines:
    def __init__(self, out: Lines, program: Program, stage: Stage) -> None:
        self.out, self.program, self.graph, self.stage = out, program, program.graph, stage
        self.place = {bucket.name: index for index, bucket in enumerate(stage.buckets)}

    def name(self, phase: Phase, chunk: int) -> str:
        return f"{phase}_{chunk}" if len(self.stage.chunks) > 1 else phase

    def method(self, routine: Routine) -> None:
        calls = [c for item in routine.body if isinstance(item, Sweep) for c in item.calls]
        inputs, outputs = (
            self._state(calls[0], routine.phase)[0],
            self._state(calls[-1], routine.phase)[1],
        )
        body = Lines()
        Routines(body, self.program, self.stage).items(routine.body, routine.phase)
        parameters = ", ".join(["self", "batch", *inputs])
        with self.out.suite(f"def {self.name(routine.phase, routine.chunk)}({parameters})"):
            add_aliases(self.out, body)
            self.out.extend(body)
            if outputs:
                self.out.add(
                    "return loss" if outputs == ["loss"] else f"return [{', '.join(outputs)}]"
                )
            elif not body.code():
                self.out.docstring("Nothing here is trained.")

    def items(self, items: Sequence[Sweep | BucketOp], phase: Phase | None) -> None:
        for item in items:
            if isinstance(item, Sweep):
                self._sweep(item, phase)
            else:
                self._guarded([self.bucket_op(item)], self._when(item))

    def bucket_op(self, instruction: BucketOp) -> str:
        assert isinstance(instruction.bucket, str)
        return f"{self.bucket(instruction.bucket)}.{instruction.action}()"

    def bucket(self, name: str) -> str:
        shared = shared_buckets(self.graph, self.stage)
        return f"self.{shared[name]}" if name in shared else f"buckets[{self.place[name]}]"

    def _sweep(self, sweep: Sweep, phase: Phase | None) -> None:
        calls = [self.graph.calls[index] for index in sweep.calls]
        first = self.place[calls[0].name]
        span = range(first, first + len(calls) * sweep.calls.step, sweep.calls.step)
        # Layers get a loop even where there is one, so that the code is the same at any depth.
        is_loop = phase is None or calls[0].layer
        steps = [self._step(item, sweep, span, phase, is_loop) for item in sweep.body]
        if not any(steps):
            return
        if not is_loop:
            self.out.comment(calls[0].name)
        with self.out.suite(f"for i in {range_text(span)}") if is_loop else nullcontext():
            if is_loop and phase:
                self.out.remark(describe_calls([call.name for call in calls]))
            for condition, group in groupby(
                (line for step in steps for line in step), lambda line: line[0]
            ):
                self._guarded([statement for _, statement in group], condition)

    def _step(
        self,
        item: Compute | BucketOp,
        sweep: Sweep,
        span: range,
        phase: Phase | None,
        is_loop: bool,
    ) -> list[tuple[str, str]]:
        """An instruction's statements, each with the condition under which it runs."""
        variants: dict[str, list[int]] = defaultdict(list)
        for call, place in zip(sweep.calls, span, strict=True):
            if isinstance(item, Compute):
                statement = self._compute(call, item.phase, "i" if is_loop else str(place))
            elif target(self.graph, self.stage, phase, item, call):
                statement = self._relative(item, None if is_loop else place)
            else:
                continue
            if statement:
                variants[statement].append(place)
        when = self._when(item) if isinstance(item, BucketOp) else ""
        if (
            isinstance(item, BucketOp)
            and is_loop
            and not variants
            and self._is_off_the_end(item, sweep, phase)
        ):
            variants[self._relative(item, None)] = []
        return [
            (
                " and ".join(
                    filter(None, [when, "" if len(at) == len(span) else membership("i", at, span)])
                ),
                text,
            )
            for text, at in variants.items()
        ]

    def _is_off_the_end(self, item: BucketOp, sweep: Sweep, phase: Phase | None) -> bool:
        """Whether an instruction is skipped only because a lone layer has no neighbour."""
        return bool(target(self.graph, self.stage, phase, replace(item, bucket=0), sweep.calls[0]))

    def _relative(self, instruction: BucketOp, place: int | None) -> str:
        offset = instruction.bucket
        if isinstance(offset, str):
            return self.bucket_op(instruction)
        index = plus("i", offset) if place is None else place + offset
        return f"buckets[{index}].{instruction.action}()"

    def _when(self, instruction: BucketOp) -> str:
        only = {"first": 0, "last": self.program.micro_batches - 1}
        if instruction.when == "always" or self.program.micro_batches == 1:
            return ""
        return f"batch.index == {only[instruction.when]}"

    def _guarded(self, statements: list[str], condition: str) -> None:
        with self.out.suite(f"if {condition}") if condition else nullcontext():
            self.out.add(*statements)

    def _state(self, index: int, phase: Phase) -> tuple[list[str], list[str]]:
        """The variables that a call's phase reads, and those that it sets."""
        region = self.graph.block_of(self.graph.calls[index]).phases[phase]
        word = "x" if phase == "forward" else "dx"
        inputs, outputs = (
            [f"{word}{n + 1 if n else ''}" for n in range(len(values))]
            for values in (region.inputs, region.outputs)
        )
        if index == len(self.graph.calls) - 1 and phase == "forward":
            outputs = ["loss"]
        elif index == len(self.graph.calls) - 1 and phase == "backward":
            inputs = ["d_loss"]
        return inputs, outputs

    def _compute(self, index: int, phase: Phase, place: str) -> str:
        call = self.graph.calls[index]
        block = self.graph.block_of(call)
        if blocks.is_empty(block, phase):
            return ""
        phases = list(block.phases)
        earlier = phases[: phases.index(phase)]
        leading, trailing = blocks.context(block.phases[phase])
        inputs, outputs = self._state(index, phase)
        number = index - self.place[call.name]
        given = {
            "w": self._tensors(index, place, "w", phase),
            "dw": self._tensors(index, place, "dw", phase),
            "batch": "batch",
            "scalars": f"buckets[{place}].scalars",
            "seeds": f"batch.seeds({plus('i', number) if place == 'i' else index})",
        }
        arguments = [
            *(given[name] for name in leading),
            *([f"saved.pop({place})"] if earlier and block.saved(earlier[-1]) else []),
            *inputs,
            *(given.get(name, f"self.{name}") for name in trailing),
        ]
        targets = [*outputs, *([f"saved[{place}]"] if block.saved(phase) else [])]
        text = f"blocks.{blocks.function_name(block, phase)}({', '.join(arguments)})"
        return f"{', '.join(targets)} = {text}" if targets else text

    def _tensors(self, index: int, place: str, kind: str, phase: Phase) -> str:
        """The weights or gradients of the buckets that a call uses: its own, and shared ones."""
        call = self.graph.calls[index]
        used = touched(self.graph, call, _USE[kind], phase)
        shared = [
            self.bucket(bucket.name)
            for bucket in self.stage.buckets
            if bucket.name != call.name and used.intersection(bucket.parameters)
        ]
        own = [f"buckets[{place}]"] if self.stage.bucket(call.name).parameters else []
        field = "weights" if kind == "w" else "grads"
        return " | ".join(f"{bucket}.{field}" for bucket in (*own, *shared))


def shared_buckets(graph: Graph, stage: Stage) -> dict[str, str]:
    """The attribute that holds each bucket of parameters that several calls use."""
    others = {CONSTANTS, *(call.name for call in graph.calls)}
    names = [bucket.name for bucket in stage.buckets if bucket.name not in others]
    return {name: f"tied_{n + 1}" if len(names) > 1 else "tied" for n, name in enumerate(names)}


def add_aliases(out: Lines, body: Lines) -> None:
    """Give short names to those of the stage's attributes that `body` indexes."""
    aliases = {"buckets": "self.buckets", "saved": "self.saved[batch.index]"}
    used = [name for name in aliases if re.search(rf"\b{name}[.\[]", body.code())]
    if used:
        out.add(f"{', '.join(used)} = {', '.join(aliases[name] for name in used)}")


def plus(variable: str, offset: int) -> str:
    return f"{variable} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else variable
