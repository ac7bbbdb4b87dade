"""The life of a run: where it starts, what it records, when it saves and why it stops."""

import enum
import math
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

from .checkpoint import RECORD
from .checkpoint.keeper import Checkpoints
from .data import Batch
from .errors import UsageError, counted, writing_to
from .launch import Options
from .lock import lock_run
from .mesh import Mesh
from .monitor.metrics import Metrics
from .optimizer import StepResult
from .state import State

Probe = Callable[[int], Mapping[str, float]]
"""All ranks call it after a step, with its number. The result joins that step's metrics."""


class _Stop(enum.IntEnum):
    """Reasons to stop that rank 0 alone can see, as numbers that it can tell the others."""

    NONE = 0
    TIME = 1
    FILE = 2


class Run:
    """Entering resumes from the run folder or starts afresh; leaving saves a checkpoint.

    Every rank takes every branch here alike, since each depends on values that all ranks share.
    """

    def __init__(
        self, mesh: Mesh, state: State, options: Options, probes: Sequence[Probe] = ()
    ) -> None:
        self._mesh = mesh
        self._state = state
        self._options = options
        self._folder = options.run_dir
        self._steps = state.settings["train"]["steps"]
        self._metrics: Metrics | None = None
        self._lock: IO[str] | None = None
        self._resumed_at = 0
        self._checkpoints = Checkpoints(mesh, state, options)
        self._probes = probes
        self._stop = _Stop.NONE
        self._started = self._step_started = time.perf_counter()

    def __enter__(self) -> Self:
        mesh, state = self._mesh, self._state
        with mesh.together():
            if mesh.rank == 0:
                with writing_to(self._folder):
                    (self._folder / "checkpoints").mkdir(parents=True, exist_ok=True)
                    self._lock = lock_run(self._folder)
        self._checkpoints.start()
        self._resumed_at = state.step
        with mesh.together():
            if mesh.rank == 0:
                self._prepare_folder()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._metrics:
            self._metrics.close()
        # All ranks raise these two at once, between steps and with the weights intact.
        if kind is None or (kind in (UsageError, SystemExit) and self._state.step > 0):
            self._checkpoints.save()
        if kind is None and self._metrics:
            print(self._closing_words(self._metrics), flush=True)
        self._state.model.close()
        if self._lock:
            self._lock.close()

    def batches(self) -> Iterator[Batch]:
        """A batch for each step to come. Each must be followed by `finish_step`."""
        stop_after = self._options.stop_after
        last = self._steps if stop_after is None else min(self._steps, stop_after)
        while self._state.step < last and not self._stop:
            self._step_started = time.perf_counter()
            yield self._state.loader.batch(self._state.step + 1)

    def finish_step(self, batch: Batch, result: StepResult) -> None:
        """Record the step, save if that is due, and decide whether to go on."""
        state = self._state
        loss, grad_norm = result.loss.item(), result.grad_norm.item()  # waits for the device
        seconds = time.perf_counter() - self._step_started
        skipped = not (math.isfinite(loss) and math.isfinite(grad_norm))
        scale = {} if result.loss_scale is None else {"loss_scale": result.loss_scale.item()}
        scaler = state.optimizer.loss_scale
        is_expected = scaler and math.isfinite(loss) and scaler.can_fall(scale["loss_scale"])
        if skipped and not is_expected:
            self._on_nonfinite(f"step {state.step + 1} has loss {loss} and grad_norm {grad_norm}")

        state.step += 1
        state.tokens += batch.tokens
        state.loader.advance()
        probed = {key: value for probe in self._probes for key, value in probe(state.step).items()}
        if self._metrics:
            line = {
                "step": state.step,
                "loss": loss,
                "grad_norm": grad_norm,
                "lr": result.lr,
                "tokens": batch.tokens,
                "total_tokens": state.tokens,
                "step_seconds": seconds,
                "tokens_per_second": batch.tokens / seconds,
                **scale,
                **probed,
            }
            self._metrics.write(line | {"skipped": True} if skipped else line)

        self._checkpoints.after_step(probed.get("eval_loss"))
        self._stop = _Stop(self._mesh.max(self._reason_to_stop()))

    def _on_nonfinite(self, problem: str) -> None:
        if self._state.settings["train"]["on_nonfinite"] == "stop":
            if self._metrics:
                self._metrics.close()
                print(f"error: {problem}; stopping before it", file=sys.stderr, flush=True)
            self._mesh.max(0)  # torchrun would kill rank 0 if another rank left before it printed
            raise SystemExit(1)
        if self._metrics:
            self._metrics.say(f"warning: {problem}; its update was skipped")

    def _reason_to_stop(self) -> _Stop:
        minutes = self._options.stop_after_minutes
        if self._mesh.rank == 0:
            if (self._folder / "STOP").exists():
                return _Stop.FILE
            if minutes is not None and time.perf_counter() - self._started >= 60 * minutes:
                return _Stop.TIME
        return _Stop.NONE

    def _prepare_folder(self) -> None:
        folder, step = self._folder, self._state.step
        with writing_to(folder):
            self._remove_old_stop_file()
            _mirror(self._options.program / "model", folder / "model")
            self._metrics = Metrics(folder / "metrics.jsonl", step, self._steps)

    def _remove_old_stop_file(self) -> None:
        """A STOP file from before the checkpoint has done its work; a newer one still counts."""
        stop = self._folder / "STOP"
        newest = self._checkpoints.newest
        if newest and stop.exists() and stop.stat().st_mtime <= (newest / RECORD).stat().st_mtime:
            stop.unlink()
            print(f"Removed {stop}, which stopped the last run.", flush=True)

    def _closing_words(self, metrics: Metrics) -> str:
        step = self._state.step
        reason = {
            _Stop.NONE: "--stop-after",
            _Stop.TIME: "--stop-after-minutes",
            _Stop.FILE: "the STOP file",
        }[self._stop]
        if self._resumed_at >= self._steps:
            outcome = f"Already finished (raise train.steps above {step} to go on)"
        elif step == self._steps:
            outcome = f"Finished {step} steps"
        else:
            outcome = f"Stopped by {reason} at step {step} of {self._steps}"
        if metrics.first_loss is not None:
            outcome += f": loss {metrics.first_loss:.4f} -> {metrics.last_loss:.4f}"
        if metrics.skipped:
            outcome += f" ({counted(metrics.skipped, 'update')} skipped)"
        export = ["shardwright", "export", str(self._folder), str(self._folder / "export")]
        return (
            f"{outcome}\n"
            f"  checkpoint  {self._checkpoints.newest}\n"
            f"  export it   {shlex.join(export)}"
        )


def _mirror(source: Path, destination: Path) -> None:
    """Copy what `export` needs besides weights, so that the run folder stands alone."""
    if source.is_dir() and source.resolve() != destination.resolve():
        shutil.copytree(source, destination, copy_function=shutil.copyfile, dirs_exist_ok=True)
