"""Requests to save and stop: signals, the STOP file and the clock.

One rank sees a request. All act on it, once they have compared notes after the step.
"""

import enum
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..launch import Options


class _Reason(enum.IntEnum):
    """Numbered above the signals, which stand for themselves."""

    TIME = 1000
    FILE = 1001


class StopRequests:
    def __init__(self, rank: int, options: Options) -> None:
        self._rank = rank
        self._file = options.run_dir / "STOP"
        self._minutes = options.stop_after_minutes
        self._started = time.monotonic()
        self._signal = 0

    @contextmanager
    def listening(self, names: Sequence[str]) -> Iterator[None]:
        """Take these signals as requests. Python allows that on its main thread alone."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = {signal.Signals[name] for name in names if on_main_thread}
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            # A scheduler and torchrun may each send theirs: the second must not spoil the exit.
            if not self._signal:
                for number, handler in earlier.items():
                    signal.signal(number, handler or signal.SIG_DFL)

    def reason(self) -> int:
        """Why this rank wants to stop, as a number that it can tell the others; or 0."""
        if self._rank == 0:
            if self._file.exists():
                return _Reason.FILE
            if self._minutes is not None and time.monotonic() - self._started >= 60 * self._minutes:
                return _Reason.TIME
        return self._signal

    def remove_spent_file(self, saved: Path) -> None:
        """A STOP file from before `saved` was written has done its work; a newer one counts."""
        if self._file.exists() and self._file.stat().st_mtime <= saved.stat().st_mtime:
            self._file.unlink()
            print(f"Removed {self._file}, which stopped the last run.", flush=True)

    def _note(self, number: int, _: object) -> None:
        self._signal = number
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
            if self._rank == 0:  # `print` must not be entered twice, and may be under way
                os.write(2, b"\nSaving after this step. Interrupt again to quit without saving.\n")


def describe_reason(reason: int) -> str:
    named = {0: "--stop-after", _Reason.TIME: "--stop-after-minutes", _Reason.FILE: "the STOP file"}
    return named.get(reason) or signal.Signals(reason).name
