"""The states that a bucket's weights and gradients pass through in a step."""

from enum import Enum

from shardwright.ir.graph import Graph
from shardwright.ir.program import WEIGHT_ACTIONS, Action, Bucket, applies
from shardwright.ir.verify.program_flat import Fault


class State(Enum):
    OFFLOADED = "offloaded"
    LOADING = "on their way to the device"
    SLICED = "only a slice"
    WHOLE = "whole"
    IN_FLIGHT = "in flight"
    REDUCED = "already reduced"
    UNLOADING = "on their way from the device"
    SUMMED = "already summed over copies or stages"


OFFLOADED, LOADING, SLICED, WHOLE, IN_FLIGHT, REDUCED, UNLOADING, SUMMED = State

Moves = dict[Action, tuple[State, State]]
"""The actions that a bucket has, each with the state before and after it."""


def _weight_moves(bucket: Bucket) -> tuple[State, Moves]:
    """The state in which a step begins, and the moves."""
    on_device = SLICED if bucket.zero else WHOLE
    start = on_device if bucket.params == "none" else OFFLOADED
    moves: Moves = {}
    if start is OFFLOADED:
        moves |= {"start_load": (OFFLOADED, LOADING), "wait_load": (LOADING, on_device)}
    if bucket.zero:
        moves |= {"start_all_gather": (SLICED, IN_FLIGHT), "wait_all_gather": (IN_FLIGHT, WHOLE)}
    if bucket.transient_weights:
        moves["release_weights"] = WHOLE, start
    return start, moves


def _gradient_moves(bucket: Bucket, data_parallel: bool) -> tuple[State, Moves]:
    start = OFFLOADED if bucket.optimizer != "none" else SLICED if bucket.zero >= 2 else WHOLE
    reduced = SLICED if start is SLICED else REDUCED
    moves: Moves = {"take_grads": (start, WHOLE)} if bucket.transient_grads else {}
    if bucket.zero:
        moves["start_reduce_scatter"] = WHOLE, IN_FLIGHT
        moves["wait_reduce_scatter"] = IN_FLIGHT, reduced
    elif data_parallel:
        moves |= {"start_all_reduce": (WHOLE, IN_FLIGHT), "wait_all_reduce": (IN_FLIGHT, reduced)}
    if start is OFFLOADED:
        moves["start_unload"] = REDUCED if data_parallel else WHOLE, UNLOADING
        moves["wait_unload"] = UNLOADING, OFFLOADED
    return start, moves


class BucketState:
    """One bucket on one stage. Each method raises Fault if its event is not allowed now."""

    def __init__(self, graph: Graph, bucket: Bucket, *, idle: bool) -> None:
        self.bucket = bucket
        self.idle = idle
        self.data_parallel = bucket.holders(graph.mesh) > 1
        self.weights, weight_moves = _weight_moves(bucket)
        self.gradients, gradient_moves = _gradient_moves(bucket, self.data_parallel)
        self.at_rest = self.weights, self.gradients
        self.unreduced = False
        self.trains = graph.trains
        self.possible = weight_moves | (gradient_moves if self.trains else {})
        self.moves = {
            action: move
            for action, move in self.possible.items()
            if not idle and applies(graph, action, bucket)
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
        if self.gradients in (IN_FLIGHT, UNLOADING):
            raise self._fault("gradients", self.gradients.value)
        if self.unreduced:
            raise self._fault("gradients", "not reduced")
        if self.bucket.transient_grads and self.gradients not in (self.at_rest[1], SUMMED):
            raise self._fault("gradients", "left taken")
        self.gradients = SUMMED

    def update(self) -> None:
        self.sum()
        if self.weights in (IN_FLIGHT, LOADING):
            raise self._fault("weights", self.weights.value)
        if self.bucket.transient_weights and self.weights is not self.at_rest[0]:
            raise self._fault("weights", "not released")

    def _why_not(self, action: Action) -> str:
        if not self.trains and action not in WEIGHT_ACTIONS:
            return "a forward-only program has no gradients"
        if action.endswith("load") and action not in self.possible:
            return "that part of the bucket is not offloaded"
        if not self.data_parallel and action not in self.possible:
            return "with dp=1 there is nothing to gather or reduce"
        if self.idle:
            return "no call uses the bucket"
        if action not in self.possible:
            return f"ZeRO {self.bucket.zero} has no {action}"
        return "the bucket has nothing to move"

    def _fault(self, part: str, condition: str) -> Fault:
        return Fault(f"the {part} of bucket `{self.bucket.name}` are {condition}")
