"""News of the rest of the job, by a way that works while the ranks' own collectives are stuck."""

import os
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import Any

import torch.distributed as dist

from ..mesh import Mesh

HANG = "hang"
"""The alarm that asks every rank to say where it is. Any other is the cause, in words."""
POLL_SECONDS = 1.0


class Peers:
    """All ranks make it together. Its methods are for the watchdog's threads."""

    def __init__(self, mesh: Mesh) -> None:
        self._rank, self._size = mesh.rank, mesh.size
        # A connection of its own: the main thread may be stuck in a request on the other.
        store: Any = mesh.meeting and mesh.meeting.store
        self._store: dist.Store | None = store and store.clone()
        self._launcher: int | None = None
        self._neighbours: dict[int, int] = {}
        """The process of each rank that the same torchrun started."""
        pids = mesh.gather([os.getpid()])[:, 0]
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._launcher = os.getppid()
            first = mesh.rank - int(os.environ["LOCAL_RANK"])
            ranks = range(first, first + int(os.environ["LOCAL_WORLD_SIZE"]))
            self._neighbours = {rank: int(pids[rank]) for rank in ranks}

    def listen(self, closed: Event, hear: Callable[[str], None]) -> None:
        """Pass on the first alarm, whichever rank raises it."""
        while not closed.wait(POLL_SECONDS):
            if alarm := self._alarm():
                hear(alarm)
                return

    def raise_alarm(self, alarm: str) -> None:
        """The job's first alarm stands."""
        if self._store:
            with suppress(dist.DistError):
                self._store.compare_set("alarm", "", alarm)

    def sign_report(self) -> bool:
        """Note that this rank has said where it is. Returns whether it is the first to."""
        if self._store:
            with suppress(dist.DistError):
                self._store.set(f"reported/{self._rank}", "")
                return self._store.add("reports", 1) == 1
        return False

    def silent_ranks(self) -> list[int]:
        if self._store:
            with suppress(dist.DistError):
                return [r for r in range(self._size) if not self._store.check([f"reported/{r}"])]
        return []

    def _alarm(self) -> str | None:
        if death := self._death():
            self.raise_alarm(death)
        try:
            if self._store and self._store.check(["alarm"]):
                return self._store.get("alarm").decode()
        except dist.DistError:
            return death or "the process that holds the job's store has gone"
        return death

    def _death(self) -> str | None:
        if self._launcher is not None and os.getppid() != self._launcher:
            return f"the launcher of rank {self._rank} has gone"
        for rank, pid in self._neighbours.items():
            try:
                os.kill(pid, 0)  # sends nothing
            except (ProcessLookupError, PermissionError):
                return f"rank {rank} has died"
        return None
