"""What is compared: the workloads, and each peer with the layout of ours that shards alike."""

from dataclasses import dataclass

RANKS = 2
KEY_VALUE_HEADS = 4
LEARNING_RATE = 1e-3
BETAS = (0.9, 0.95)
GRADIENT_CLIP = 1.0
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    """A Llama with an untied head, and the shape of its batch."""

    hidden: int
    layers: int
    feed_forward: int
    sequence: int
    micro_batch: int
    global_batch: int
    vocabulary: int = 8192
    head_size: int = 64
    lean: bool = False
    """A peer that can trade time for memory does so."""
    rounds: int = 1
    """Launches of each side, unless a flag says otherwise."""


@dataclass(frozen=True)
class Peer:
    trainer: str
    """`module:class`, a `bench.peer.Trainer`. Only the peer's own processes import it."""
    ours: tuple[str, ...]
    """The overrides for `compile`."""
    build: str | None = None
    """A module that compiles the peer's extensions. It runs once, before anything is measured."""


WORKLOADS = {
    "comm": Workload(512, 8, 1408, sequence=64, micro_batch=1, global_batch=4, rounds=3),
    "compute": Workload(512, 8, 1408, sequence=256, micro_batch=2, global_batch=16),
    "memory": Workload(1024, 12, 2816, sequence=128, micro_batch=1, global_batch=4, lean=True),
    "tiny": Workload(256, 2, 64, sequence=8, micro_batch=1, global_batch=4),  # checks the set-up
}


def zero(stage: int, *more: str) -> tuple[str, ...]:
    return (f"parallel.dp={RANKS}", f"parallel.zero={stage}", *more)


def _deepspeed(trainer: str, ours: tuple[str, ...]) -> Peer:
    return Peer(f"bench.deepspeed:{trainer}", ours, build="bench.deepspeed")


# Neighbours with the same layout share the launches of our side.
PEERS = {
    "ddp": Peer("bench.pytorch:DDP", zero(0)),
    "deepspeed-1": _deepspeed("Zero1", zero(1)),
    "deepspeed-2": _deepspeed("Zero2", zero(2)),
    "deepspeed-offload": _deepspeed("ZeroOffload", zero(2, "memory.offload.optimizer=cpu")),
    "deepspeed-3": _deepspeed("Zero3", zero(3)),
    "fsdp2": Peer("bench.pytorch:FSDP2", zero(3)),
    "fsdp2-gathered": Peer("bench.pytorch:FSDP2Gathered", zero(3, "memory.budget=8GiB")),
}
