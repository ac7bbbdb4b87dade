"""The ranks' meeting place, cleared of what earlier starts of the job left there.

torchrun's store outlives a restart, so ranks could read the addresses of their dead forerunners.
Its count of restarts cannot tell the starts apart, since it differs between machines.
"""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .errors import Problem

TIMEOUT = timedelta(minutes=30)
"""For the ranks to meet, and the least for a collective: NCCL's 10 minutes are too few."""
_TICKETS = "shardwright/tickets"


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    """Holds the keys of this start alone."""
    is_restart: bool
    timeout: timedelta
    """For a collective."""


def join(device: torch.device, hang_minutes: float | None) -> Meeting:
    """Initialise torch.distributed. It gives up on a hang later than the watchdog reports one."""
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    start = _agree_on_start(store, rank, size)
    timeout = timedelta(days=7) if hang_minutes is None else timedelta(minutes=2 * hang_minutes)
    timeout = max(TIMEOUT, timeout)
    store.set_timeout(timeout)
    store = dist.PrefixStore(f"shardwright/{start}", store)
    job: dict[str, Any] = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
    if device.type == "cuda":
        # Transfers on several groups overlap; this makes NCCL launch them in the host's order.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        dist.init_process_group("nccl", device_id=device, **job)
    else:
        dist.init_process_group("gloo", **job)
    return Meeting(store, start > 1, timeout)


def _agree_on_start(store: dist.Store, rank: int, size: int) -> int:
    """Rank 0 numbers this start. The others ask for the number under keys never used before."""
    if rank == 0:
        start = store.add("shardwright/starts", 1)
        _answer(store, start, size, time.monotonic() + TIMEOUT.total_seconds())
    else:
        start = int(store.get(f"{_TICKETS}/{store.add(_TICKETS, 1)}"))
        store.add(f"shardwright/{start}/joined", 1)
    return start


def _answer(store: dist.Store, start: int, size: int, deadline: float) -> None:
    """Answer every ticket until all ranks have joined. Those of dead ranks are never read."""
    answered = 0
    while (joined := 1 + store.add(f"shardwright/{start}/joined", 0)) < size:
        if time.monotonic() > deadline:
            raise Problem(
                f"only {joined} of {size} ranks have joined the job",
                help="look at the other machines' logs, and check that they can reach this one",
            )
        issued = store.add(_TICKETS, 0)
        for ticket in range(answered + 1, issued + 1):
            store.set(f"{_TICKETS}/{ticket}", str(start))
        answered = issued
        time.sleep(0.005)
