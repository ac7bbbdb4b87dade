"""The states that a bucket's weights and gradients pass through in a step, by ZeRO stage."""

from dataclasses import dataclass
from enum import Enum

from shardwright.ir.graph import Graph
from shardwright.ir.program import WEIGHT_ACTIONS, Action, Bucket, applies
from shardwright.ir.verify.program_flat import Fault


class State(Enum):
    SLICED = "only a slice"
    WHOLE = "whole"
    IN_FLIGHT = "in flight"
    REDUCED = "already reduced"
    SUMMED = "already summed over copies or stages"


SLICED, WHOLE, IN_FLIGHT, REDUCED, SUMMED = State


@dataclass(frozen=True)
class Lifecycle:
    weights: State
    gradients: State
    """The states in which a step begins."""
    moves: dict[Action, tuple[State, State]]
    """The actions that the ZeRO stage has, each with the state before and after it."""


_GATHER: dict[Action, tuple[State, State]] = {
    "start_all_gather": (SLICED, IN_FLIGHT),
    "wait_all_gather": (IN_FLIGHT, WHOLE),
}
_REDUCE_EACH_MICRO_BATCH: dict[Action, tuple[State, State]] = {
    "take_grads": (SLICED, WHOLE),
    "start_reduce_scatter": (WHOLE, IN_FLIGHT),
    "wait_reduce_scatter": (IN_FLIGHT, SLICED),
}
LIFECYCLES = {
    0: Lifecycle(
        WHOLE,
        WHOLE,
        {"start_all_reduce": (WHOLE, IN_FLIGHT), "wait_all_reduce": (IN_FLIGHT, REDUCED)},
    ),
    1: Lifecycle(
        SLICED,
        WHOLE,
        {
            **_GATHER,
            "start_reduce_scatter": (WHOLE, IN_FLIGHT),
            "wait_reduce_scatter": (IN_FLIGHT, REDUCED),
        },
    ),
    2: Lifecycle(SLICED, SLICED, {**_GATHER, **_REDUCE_EACH_MICRO_BATCH}),
    3: Lifecycle(
        SLICED, SLICED, {**_GATHER, "release_weights": (WHOLE, SLICED), **_REDUCE_EACH_MICRO_BATCH}
    ),
}


class BucketState:
    """One bucket on one stage. Each method raises Fault if its event is not allowed now."""

    def __init__(self, graph: Graph, bucket: Bucket, *, idle: bool) -> None:
        self.bucket = bucket
        self.idle = idle
        self.data_parallel = graph.mesh.size("dp") > 1
        self.lifecycle = LIFECYCLES[bucket.zero]
        self.weights, self.gradients = self.lifecycle.weights, self.lifecycle.gradients
        self.unreduced = False
        self.moves = {
            action: move
            for action, move in self.lifecycle.moves.items()
            if self.data_parallel and not idle and applies(graph, action, bucket)
        }

    def act(self, action: Action) -> None:
        if action not in self.moves:
            raise Fault(self._why_not(action))
        before, after = self.moves[action]
        if action in WEIGHT_ACTIONS:
            if self.weights is not before:
                raise self._fault("weights", self.weights.value)
            self.weights = after
        else:
            if self.gradients is not before:
                raise self._fault("gradients", self.gradients.value)
            self.gradients = after
            self.unreduced = False  # A reduction has begun or ended, or the buffer is new.

    def read(self) -> None:
        if self.weights is not WHOLE:
            raise self._fault("weights", self.weights.value)

    def accumulate(self) -> None:
        if self.gradients is not WHOLE:
            raise self._fault("gradients", self.gradients.value)
        self.unreduced = self.data_parallel

    def sum(self) -> None:
        """The gradients are read as final, so nothing more may be added to them or reduced."""
        if self.gradients is IN_FLIGHT:
            raise self._fault("gradients", IN_FLIGHT.value)
        if self.unreduced:
            raise self._fault("gradients", "not reduced")
        if self.gradients is WHOLE and self.lifecycle.gradients is SLICED:
            raise self._fault("gradients", "left taken")
        self.gradients = SUMMED

    def update(self) -> None:
        self.sum()
        if self.weights is IN_FLIGHT:
            raise self._fault("weights", IN_FLIGHT.value)
        if self.weights is WHOLE and "release_weights" in self.moves:
            raise self._fault("weights", "not released")

    def _why_not(self, action: Action) -> str:
        if not self.data_parallel:
            return "with dp=1 there is nothing to gather or reduce"
        if self.idle:
            return "no call uses the bucket"
        if action not in self.lifecycle.moves:
            return f"ZeRO {self.bucket.zero} has no {action}"
        return "the bucket has nothing to move"

    def _fault(self, part: str, condition: str) -> Fault:
        return Fault(f"the {part} of bucket `{self.bucket.name}` are {condition}")
