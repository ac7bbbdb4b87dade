"""What a program sends between ranks. `check`, `inspect` and the cost model all read this.

A new collective is a row in `IN_BLOCKS`, and a new instruction a row in `instructions.py`.
"""

from shardwright.ir.transfers.blocks import IN_BLOCKS
from shardwright.ir.transfers.instructions import Arrival, Transfers, likeness, with_arrivals
from shardwright.ir.transfers.transfer import WORLD, Purpose, Ranks, Transfer

__all__ = [
    "IN_BLOCKS",
    "WORLD",
    "Arrival",
    "Purpose",
    "Ranks",
    "Transfer",
    "Transfers",
    "likeness",
    "with_arrivals",
]
