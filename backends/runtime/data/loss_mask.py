"""`PREFIX.mask`: after a header, one bit for each token, lowest first. 1 counts in the loss."""

import struct
from pathlib import Path

import numpy as np

from ..errors import UsageError
from .mapping import damaged, map_bytes, read, signature

MAGIC = b"LOSSMASK"
VERSION = 1
HEADER = struct.Struct("<8sQQQ16s")
"""Magic, version, tokens, tokens that count, and the tokens' signature."""


class LossMask:
    def __init__(self, path: Path, tokens: np.ndarray) -> None:
        data = map_bytes(path)
        if len(data) < HEADER.size or data[: len(MAGIC)].tobytes() != MAGIC:
            raise damaged(path, "the file does not begin as a loss mask does")
        _, version, length, self.counted, written_for = HEADER.unpack_from(data.data)
        if version != VERSION:
            raise UsageError(
                f"the loss mask has version {version}, but this program reads {VERSION}",
                at=str(path),
                help="upgrade Shardwright and compile again",
            )
        if written_for != signature(tokens):
            raise UsageError(
                "the loss mask was written for other tokens",
                at=str(path),
                help="run `shardwright data` again, or remove the mask to train on every token",
            )
        self.bits = data[HEADER.size :]
        if len(self.bits) != (length + 7) // 8:
            raise damaged(path, f"the loss mask does not have a bit for each of {length:,} tokens")

    def counts(self, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(read(self.bits, start // 8, (stop + 7) // 8), bitorder="little")
        return bits[start % 8 :][: stop - start].view(bool)
