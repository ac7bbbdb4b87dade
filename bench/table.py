"""What is compared: the workloads, and each peer with the layout of ours that shards alike."""

from dataclasses import dataclass

RANKS = 2
VOCABULARY = 8192
HEAD_SIZE = 64
KEY_VALUE_HEADS = 4
LEARNING_RATE = 1e-3
BETAS = (0.9, 0.95)
GRADIENT_CLIP = 1.0
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    """A Llama in fp32 with an untied head, and the shape of its batch."""

    hidden: int
    layers: int
    feed_forward: int
    sequence: int
    micro_batch: int
    global_batch: int


@dataclass(frozen=True)
class Peer:
    trainer: str
    """`module:class`, a `bench.peer.Trainer`. Only the peer's own processes import it."""
    ours: tuple[str, ...]
    """The overrides for `compile`."""


WORKLOADS = {
    "comm": Workload(512, 8, 1408, sequence=64, micro_batch=1, global_batch=4),
    "compute": Workload(512, 8, 1408, sequence=256, micro_batch=2, global_batch=16),
    "memory": Workload(1024, 12, 2816, sequence=128, micro_batch=1, global_batch=4),
    "tiny": Workload(256, 2, 64, sequence=8, micro_batch=1, global_batch=4),  # checks the set-up
}

PEERS = {
    "ddp": Peer("bench.pytorch:DDP", ours=("parallel.dp=2",)),
    "fsdp2": Peer("bench.pytorch:FSDP2", ours=("parallel.dp=2", "parallel.zero=3")),
}
