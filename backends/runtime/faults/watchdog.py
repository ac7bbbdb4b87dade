"""Ends a job that cannot go on: one that hangs, or has lost a rank.

A thread looks at the main thread's stack once a second, so the step does nothing for it.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Self

from ..launch import Options
from ..mesh import Mesh
from ..model import Model
from .peers import HANG, POLL_SECONDS, Peers
from .whereabouts import describe_device, describe_stack, frames_from

REPORT_SECONDS = 3 * POLL_SECONDS
"""What the other ranks get to hear the alarm and report, before this one's exit disturbs them."""


class Watchdog:
    """All ranks enter it together. `minutes` is how long a rank may stay at one instruction."""

    def __init__(self, mesh: Mesh, model: Model, options: Options, minutes: float | None) -> None:
        self.activity = "the start"
        """What the run is doing, for the report. A change counts as progress."""
        self._mesh, self._model, self._minutes = mesh, model, minutes
        self._program = options.program.resolve()
        self._folder = options.run_dir / "hang"
        self._watched = threading.get_ident()
        self._closed, self._ending = threading.Event(), threading.Lock()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self._peers = Peers(self._mesh)
        # Two threads, since a request to the store of a dead machine may never return.
        self._threads.append(_start(self._peers.listen, self._closed, self._end))
        if self._minutes is not None:
            self._threads.append(_start(self._watch, 60 * self._minutes))
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(4 * REPORT_SECONDS)

    def _watch(self, limit: float) -> None:
        """Counts its own ticks, so the time that a job spends suspended is no hang."""
        tick = min(POLL_SECONDS, limit / 4)
        last, stalled = None, 0.0
        while not self._closed.wait(tick):
            position = self._position()
            last, stalled = position, stalled + tick if position == last else 0.0
            if stalled >= limit:
                _start(self._peers.raise_alarm, HANG)
                self._end(HANG)

    def _position(self) -> Hashable:
        """Only the program's own code counts: a library that polls is getting nowhere."""
        folder, users = f"{self._program}{os.sep}", f"{self._program / 'imports'}{os.sep}"
        return self.activity, *(
            (frame.f_code, frame.f_lasti)
            for frame in frames_from(sys._current_frames().get(self._watched))
            if (file := frame.f_code.co_filename).startswith(folder) and not file.startswith(users)
        )

    def _end(self, alarm: str) -> None:
        """Exit without unwinding: the main thread is in a call that will not return."""
        with self._ending:
            if alarm != HANG:
                # Over gloo the main thread is about to fail by itself; or the run is ending well.
                if not self._closed.wait(POLL_SECONDS):
                    _say(f"error: rank {self._mesh.rank} stops in {self.activity}: {alarm}")
                    os._exit(1)
                return
            # The hang may be the disk's or the driver's, and then the report hangs too.
            report = _start(self._report)
            time.sleep(REPORT_SECONDS + POLL_SECONDS)
            report.join(2 * REPORT_SECONDS)
            os._exit(1)

    def _report(self) -> None:
        mesh = self._mesh
        place = " ".join(f"{axis}={mesh[axis].index}" for axis in mesh if mesh[axis].size > 1)
        who = ", ".join(filter(None, [place, f"pid {os.getpid()} on {socket.gethostname()}"]))
        frames = list(frames_from(sys._current_frames().get(self._watched)))
        heading = f"error: the job hangs in {self.activity}; rank {mesh.rank} ({who}) is at"
        _say(text := _paragraph(heading, describe_stack(self._program, frames, self._model)))
        is_first = self._peers.sign_report()
        if mesh.device.type == "cuda":
            _say(device := _paragraph(f"on rank {mesh.rank},", describe_device(self._program)))
            text += f"\n{device}"
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            with (self._folder / f"rank-{mesh.rank}.txt").open("a", encoding="utf-8") as file:
                print(text, time.asctime(), sep="\n\n", file=file, flush=True)
                faulthandler.dump_traceback(file)
        if is_first or mesh.size == 1:
            time.sleep(REPORT_SECONDS)
            if silent := self._peers.silent_ranks():
                _say("note: these ranks did not answer: " + ", ".join(map(str, silent)))
            _say(
                f"note: each rank's stacks are in {self._folder}\n"
                f"help: if the job is only slow, raise faults.hang_minutes from {self._minutes:g}"
            )


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="watchdog", daemon=True)
    thread.start()
    return thread


def _paragraph(heading: str, lines: list[str]) -> str:
    return "\n  ".join([heading, *lines])


def _say(text: str) -> None:
    """In one write, so that ranks' reports do not mix, and past any lock on `sys.stderr`."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))
