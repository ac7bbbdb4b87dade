"""Randomness as a function of where it is used, so that no generator state is ever saved."""

import hashlib
from dataclasses import dataclass

import torch


def derive(*key: int | str) -> int:
    """64 random-looking bits that depend on `key` alone, on every machine."""
    text = " ".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Seeds:
    """The random streams of one call on one micro-batch. Recompute and resume replay them."""

    device: torch.device
    key: tuple[int, ...]

    def use(self, stream: int, *coordinates: int) -> None:
        """Seed the next random operator. Ranks draw alike unless their `coordinates` differ."""
        seed = derive(*self.key, stream, *coordinates)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
