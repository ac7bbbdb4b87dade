"""Everything that a run tells its user. On ranks other than 0 it does nothing."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import counted, writing_to
from ..settings import flatten
from ..state import State
from .boards import Boards
from .metrics import Metrics


class Reporter:
    def __init__(self, rank: int, state: State, run: Path) -> None:
        self._rank, self._state, self._folder = rank, state, run
        self._steps = state.settings["train"]["steps"]
        self._metrics: Metrics | None = None
        self._boards = Boards()
        self._opened_at = 0
        self.path = run / "metrics.jsonl"

    def open(self, *, rolled_back: bool) -> None:
        """Go on from the state's step."""
        self._opened_at = self._state.step
        if self._rank == 0:
            self._open_metrics(rolled_back)
            self._boards.open(self._folder, self._state.step, flatten(self._state.settings))

    def rewind(self) -> None:
        """The state has been rolled back."""
        if self._metrics:
            self._metrics.close()
            self._open_metrics(rolled_back=True)
            self._boards.rewind(self._state.step)

    def write(self, line: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.write(line)
            self._boards.write(line)

    def say(self, message: str) -> None:
        if self._metrics:
            self._metrics.say(message)

    def close(self, *, failed: bool) -> None:
        if self._metrics:
            self._metrics.close()
        self._boards.close(failed)

    def sum_up(
        self, stopped_by: str, checkpoint: Path | None, best: tuple[float, int] | None
    ) -> None:
        if not (metrics := self._metrics):
            return
        step = self._state.step
        if self._opened_at >= self._steps:
            outcome = f"Already finished (raise train.steps above {step} to go on)"
        elif step == self._steps:
            outcome = f"Finished {step} steps"
        else:
            outcome = f"Stopped by {stopped_by} at step {step} of {self._steps}"
        if metrics.first_loss is not None:
            outcome += f": loss {metrics.first_loss:.4f} -> {metrics.last_loss:.4f}"
        if metrics.skipped:
            outcome += f" ({counted(metrics.skipped, 'update')} skipped)"
        export = ["shardwright", "export", str(self._folder), str(self._folder / "export")]
        lines = [outcome, f"checkpoint  {checkpoint}", f"export it   {shlex.join(export)}"]
        if best:
            lines.append(f"best        eval_loss {best[0]:.4f}; export that with --step {best[1]}")
        print("\n  ".join(lines), flush=True)

    def _open_metrics(self, rolled_back: bool) -> None:
        undone = self._folder / "rolled-back.jsonl" if rolled_back else None
        with writing_to(self._folder):
            self._metrics = Metrics(self.path, self._state.step, self._steps, undone)
