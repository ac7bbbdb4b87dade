"""Going back to a checkpoint, and from then on passing over the batches that did harm.

The steps between the checkpoint and those batches are taken again as they were, so the outcome
does not depend on when checkpoints happened to be saved.
"""

import math
from dataclasses import asdict
from functools import cached_property
from typing import Any

from ..checkpoint import list_checkpoints
from ..checkpoint.folders import read_records
from ..checkpoint.keeper import Checkpoints
from ..errors import Problem, UsageError, counted, shared
from ..launch import Options
from ..mesh import Mesh
from ..state import State
from .journal import JOURNAL, Rollback, read_journal, write_journal


class Rollbacks:
    """All ranks call each method together. Those that go back return what to tell the user."""

    def __init__(
        self, mesh: Mesh, state: State, checkpoints: Checkpoints, options: Options
    ) -> None:
        self._mesh, self._state, self._checkpoints = mesh, state, checkpoints
        self._folder = options.run_dir
        self._journal = options.run_dir / JOURNAL
        self._options = state.settings["faults"]
        self._done: list[Rollback] = []

    def start(self) -> str | None:
        """Take up the rollbacks that came after the checkpoint, and finish one that was cut off."""
        mesh, state = self._mesh, self._state
        known = [Rollback(**entry) for entry in state.extra.get("rollbacks", [])]
        has_checkpoints = bool(self._saved_steps())
        with mesh.together():
            if mesh.rank == 0 and not has_checkpoints:  # what is left of a run that was deleted
                self._journal.unlink(missing_ok=True)
            written = read_journal(self._journal) if mesh.rank == 0 else []
        later = [each for each in mesh.broadcast(written) if each not in known]
        self._adopt(known + later)
        if later and state.step > (step := min(each.checkpoint for each in later)):
            return self._go_back(step)
        return None

    def pass_over_skipped(self) -> None:
        """Move the loader on, if its next batch is one to skip."""
        loader = self._state.loader
        loader.position = self._after_skipped(loader.position)

    def by_request(self, to: int, batches: int | None, reached: int) -> str | None:
        """The flags' rollback, in a run that has `reached` a step. A restart does not repeat it."""
        flags = f"--roll-back-to {to}" + ("" if batches is None else f" --skip-batches {batches}")
        if any(each.cause == flags for each in self._done):
            self._mesh.print(f"This run has already had `{flags}`, and goes on from there.")
            return None
        saved = self._saved_steps()
        earlier = [step for step in saved if step <= to]
        if to > reached or not earlier:
            raise UsageError(
                f"the run has only reached step {reached}"
                if to > reached
                else f"the run has no checkpoint at or before step {to}",
                at=flags,
                note="the saved steps are " + (", ".join(map(str, saved)) or "none"),
                help="name a step from the oldest checkpoint to the last in metrics.jsonl",
            )
        self._check_batch(earlier[-1], flags)
        last = reached if batches is None else to + batches
        return self._roll_back(flags, False, reached, earlier[-1], range(to + 1, last + 1))

    def after_fault(self, cause: str, first_bad: int) -> str:
        """Undo the step under way and those back to `first_bad`, with a margin before it."""
        step, options = self._state.step + 1, self._options
        recent = [r for r in self._done if r.automatic and r.step > step - options["spike_window"]]
        if len(recent) >= options["max_rollbacks"]:
            raise shared(
                Problem(
                    f"{cause}, after {counted(len(recent), 'rollback')} near this step",
                    at=str(self._journal),
                    note="other batches did not help, so the data is probably not the cause",
                    help="resume with a lower optimizer.lr, or raise faults.max_rollbacks",
                )
            )
        saved = [each for each in self._saved_steps() if each < first_bad]
        if not saved:
            raise shared(
                Problem(
                    f"{cause}, and there is no earlier checkpoint to roll back to",
                    at=str(self._folder),
                    help="raise checkpoint.keep",
                )
            )
        first = max(first_bad - options["rollback_margin"], saved[0] + 1)
        checkpoint = max(each for each in saved if each < first)
        return self._roll_back(cause, True, step, checkpoint, range(first, step + 1))

    def _check_batch(self, checkpoint: int, flags: str) -> None:
        """Steps are turned into samples by the present batch size."""
        key, now = "train.global_batch", self._state.settings["train"]["global_batch"]
        record = read_records(self._folder)[checkpoint] if self._mesh.rank == 0 else {}
        if (before := self._mesh.broadcast(record.get("settings", {}).get(key, now))) != now:
            raise UsageError(
                f"step {checkpoint} was trained with {key}={before}, not {now}",
                at=flags,
                note="so the steps since then do not tell which samples to skip",
                help=f"roll back with {key}={before}, or go back with checkpoint.load",
            )

    def _roll_back(
        self, cause: str, automatic: bool, step: int, checkpoint: int, skipped: range
    ) -> str:
        rollback = Rollback(
            cause=cause,
            automatic=automatic,
            step=step,
            checkpoint=checkpoint,
            skip_from=self._position_of(skipped.start),
            skip_to=self._position_of(skipped.stop),
            samples=self._samples,
        )
        with self._mesh.together():
            if self._mesh.rank == 0:
                write_journal(self._journal, [*self._done, rollback])
        self._done.append(rollback)
        outcome = self._go_back(checkpoint)
        if len(skipped) == 1:
            outcome += f"; the batch of step {skipped[0]} will be skipped"
        elif skipped:
            outcome += f"; the batches of steps {skipped[0]} to {skipped[-1]} will be skipped"
        return outcome

    def _go_back(self, step: int) -> str:
        if self._checkpoints.roll_back(step) is None:
            raise shared(
                Problem(
                    f"there is no whole checkpoint at or before step {step} to roll back to",
                    at=str(self._journal),
                    help="restore one from a copy, or delete this file to go on without",
                )
            )
        self._adopt(self._done)
        return f"Rolled back to step {self._state.step}"

    def _adopt(self, rollbacks: list[Rollback]) -> None:
        """Checkpoints carry the list too, which tells those before a rollback from those after."""
        self._done = rollbacks
        self._state.extra["rollbacks"] = [asdict(each) for each in rollbacks]

    def _saved_steps(self) -> list[int]:
        """As rank 0 sees them, once a save that is under way has ended."""
        self._checkpoints.wait()
        return self._mesh.broadcast(list(list_checkpoints(self._folder)))

    def _position_of(self, step: int) -> int:
        """Where the batch of a past or coming step starts."""
        state = self._state
        batch = state.settings["train"]["global_batch"]
        position = self._after_skipped(state.loader.position)
        for _ in range(step, state.step + 1):
            position = max(0, self._before_skipped(position) - batch)
        ahead = max(0, step - state.step - 1)
        for start, _ in sorted(self._skipped()):
            steps = min(ahead, max(0, math.ceil((start - position) / batch)))
            position, ahead = self._after_skipped(position + steps * batch), ahead - steps
        return position + ahead * batch

    def _after_skipped(self, position: int) -> int:
        for start, stop in sorted(self._skipped()):
            position = stop if start <= position < stop else position
        return position

    def _before_skipped(self, position: int) -> int:
        for start, stop in sorted(self._skipped(), key=lambda span: -span[1]):
            position = start if start < position <= stop else position
        return position

    def _skipped(self) -> list[tuple[int, int]]:
        return [(r.skip_from, r.skip_to) for r in self._done if r.samples == self._samples]

    @cached_property
    def _samples(self) -> dict[str, Any]:
        state = self._state
        seq_len = state.settings["train"]["seq_len"]
        return {"corpus": state.loader.corpus.fingerprint(), "seq_len": seq_len}
