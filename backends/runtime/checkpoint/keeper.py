"""Where a run starts from, and when it saves."""

import importlib
import json
import math
import sys
import time
from dataclasses import replace
from pathlib import Path

from ..adapters import adapters_in
from ..errors import DiskError, Problem, writing_to
from ..faults.journal import JOURNAL
from ..initial import InitialWeights
from ..launch import Options
from ..mesh import Mesh
from ..state import State
from ..stores import Piece
from .division import own_pieces
from .folders import Retention, best_checkpoints, list_checkpoints, tidy_checkpoints
from .frozen import DamagedFrozen, FrozenWeights
from .origin import Origin, Start
from .reader import VERSION, DamagedCheckpoint
from .save import Save
from .search import Search, check_shared
from .settings import check_checkpoint, wants_background
from .snapshot import Snapshot


class Checkpoints:
    """All ranks call each method together, between steps."""

    def __init__(self, mesh: Mesh, state: State, options: Options) -> None:
        self._mesh, self._state, self._options = mesh, state, options
        self._folder = options.run_dir
        self._settings = state.settings["checkpoint"]
        self._pieces = own_pieces(mesh, state.held(frozen=False))
        frozen = own_pieces(mesh, state.held(frozen=True))
        self._frozen = FrozenWeights(mesh, self._folder, state.model.entries, frozen, self._initial)
        self._snapshot: Snapshot | None = None
        self._pending: Save | None = None
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._eval_losses: dict[int, float] = {}
        """The latest alone, by its step."""
        self._best_loss = math.inf
        held_out, batches = state.loader.corpus.held_out, state.settings["eval"]["batches"]
        self._held_out = f"{batches} batches of {held_out.fingerprint()}" if held_out else "none"
        """Only losses on the same data compare."""
        keys = "keep", "keep_every", "keep_best"
        self._retention = Retention(*(self._settings[key] for key in keys))
        self._is_owed = False
        self.is_in_doubt = False
        """The run may have to go back, so periodic saves wait and no checkpoint is deleted."""

    def start(self) -> None:
        """Resume from a checkpoint, or else read the starting weights."""
        mesh, search = self._mesh, Search(self._mesh, self._frozen.mend)
        check_checkpoint(self._state.settings)
        check_shared(mesh, self._folder)
        origin = Origin(search, self._folder, self._settings)
        start = origin.choose()
        with mesh.together():
            self._read(start)
            is_saved = start.is_own and self._is_listed(start)
        self._frozen.store(start.checkpoint)
        self._go_on(search, is_saved=is_saved)
        if start.is_own and not is_saved:  # It was set aside, so a restart would not find it.
            self.save()
        with mesh.together():
            if mesh.rank == 0:
                with writing_to(self._folder):
                    if origin.is_loading:  # The checkpoint has its own list of rollbacks.
                        (self._folder / JOURNAL).unlink(missing_ok=True)
                    origin.write()
        if self._saves_in_background():
            self._snapshot = Snapshot(self._pieces, mesh.device)
            if mesh.rank == 0:  # In the thread, the import would hold training up.
                importlib.import_module(".storage", __package__)
        self._saved_at = time.monotonic()

    def after_step(self, eval_loss: float | None) -> None:
        """Start a save, if that is due. Raises the failure of one that ran in the background."""
        if eval_loss is not None and math.isfinite(eval_loss):
            self._eval_losses = {self._state.step: eval_loss}
        if self._pending and self._pending.can_finish():
            self.wait()
        if not self._is_due(is_evaluated=eval_loss is not None):
            return
        if self._snapshot:
            self.wait()  # The one before still reads the snapshot.
            self._begin(self._snapshot.take()).start()
        else:
            self.save()
        self._saved_at = time.monotonic()

    def save(self) -> None:
        """Returns once the present step's checkpoint is published."""
        self.wait()
        if self._saved_step != self._state.step:
            self._begin(self._pieces)
            self.wait()

    def roll_back(self, to: int) -> int | None:
        """Restore the newest whole checkpoint at or before step `to`, and return its step.

        Later ones are set aside. If there is none, nothing changes.
        """
        self.wait()
        search = Search(self._mesh, self._frozen.mend)
        if (checkpoint := search.newest(self._folder, at_most=to)) is None:
            return None
        with self._mesh.together():
            try:
                self._state.restore(checkpoint, allow_data_change=True)
            except DamagedCheckpoint as error:  # Only a part is restored, which must not be saved.
                raise DiskError(error.message, at=error.at, help=error.help) from None
            for bucket in self._state.model.buckets:
                bucket.round_masters()
        self._frozen.store(checkpoint)
        self._go_on(search, is_saved=True)
        return self._state.step

    def close(self) -> None:
        """Wait for a background save. It does not communicate, so it is safe on every way out."""
        if (pending := self._pending) and (error := pending.leave()):
            cause = error.message if isinstance(error, Problem) else repr(error)
            print(f"warning: step {pending.step} was not saved: {cause}", file=sys.stderr)
        self._frozen.close()

    @property
    def newest(self) -> Path | None:
        """The run's last published checkpoint."""
        saved = list_checkpoints(self._folder)
        return saved[max(saved)] if saved else None

    @property
    def best(self) -> tuple[float, int] | None:
        """With `keep_best`, the lowest evaluation loss among the checkpoints, and its step."""
        is_kept = self._settings["keep_best"]
        return best_checkpoints(self._folder).get(self._held_out) if is_kept else None

    def _read(self, start: Start) -> None:
        state, checkpoint = self._state, start.checkpoint
        if checkpoint and start.weights_only:
            state.take_weights(checkpoint)
            self._mesh.print(f"Starting from the weights of {checkpoint.path}")
        elif checkpoint:
            notes = state.restore(checkpoint, allow_data_change=self._options.allow_data_change)
            self._mesh.print("\n  ".join([f"Resuming from {checkpoint.path}", *notes]))
        elif state.settings["model"]["weights"]:
            state.note_other_base()
        state.model.initialise(self._initial(), restored=checkpoint.weights if checkpoint else ())

    def _initial(self) -> InitialWeights:
        return InitialWeights(self._options.program, self._state.settings)

    def _is_listed(self, start: Start) -> bool:
        listed = list_checkpoints(self._folder).get(self._state.step)
        return bool(listed and start.checkpoint and listed.samefile(start.checkpoint.path))

    def _go_on(self, search: Search, *, is_saved: bool) -> None:
        """Make the present state the run's latest."""
        step = self._state.step
        with self._mesh.together():
            if self._mesh.rank == 0:
                with writing_to(self._folder):
                    tidy_checkpoints(self._folder, step if is_saved else step - 1, search.damaged)
                self._best_loss = best[0] if (best := self.best) else math.inf
        self._saved_step, self._eval_losses = step if is_saved else None, {}
        self._is_owed = self.is_in_doubt = False

    def _saves_in_background(self) -> bool:
        settings, buckets = self._state.settings, self._state.model.buckets
        if not wants_background(self._settings):
            return False
        offloads = any(b.optimizer_tier != "none" or b.owned_weights.offloaded for b in buckets)
        if self._mesh.max(int(offloads)):
            return False
        compiled = json.loads((self._options.program / "settings.json").read_bytes())
        if settings["memory"]["host_budget"] and not wants_background(compiled["checkpoint"]):
            self._mesh.print(
                "Training will wait for each save, since the plan for memory.host_budget has no "
                "room for a copy. Compile with these checkpoint settings to plan one."
            )
            return False
        return True

    def _is_due(self, *, is_evaluated: bool) -> bool:
        """Rank 0 alone reads the clock and knows the best loss."""
        settings, step = self._settings, self._state.step
        self._is_owed |= bool(settings["every"] and step % settings["every"] == 0)
        if self._retention.is_milestone(step) or (self._is_owed and not self.is_in_doubt):
            return True
        minutes = None if self.is_in_doubt else settings["every_minutes"]
        compares = settings["keep_best"] and is_evaluated
        if not (minutes or compares):
            return False
        is_late = minutes and time.monotonic() - self._saved_at >= 60 * minutes
        is_best = compares and self._eval_losses.get(step, math.inf) < self._best_loss
        return bool(self._mesh.max(int(self._mesh.rank == 0 and bool(is_late or is_best))))

    def _begin(self, pieces: list[Piece]) -> Save:
        loss = self._eval_losses.get(self._state.step)
        record = self._state.record() | {
            "eval_loss": loss,
            "held_out": self._held_out,
            "is_milestone": self._retention.is_milestone(self._state.step),
        }
        if adapters_in(self._state.model.entries):
            record["version"] = VERSION
        retention, self._is_owed = self._retention, False
        if self.is_in_doubt:
            retention = replace(retention, keep=sys.maxsize)
        if loss is not None:
            self._best_loss = min(self._best_loss, loss)
        self._pending = Save(self._mesh, self._folder, pieces, record, retention, self._frozen)
        return self._pending

    def wait(self) -> None:
        """Returns once a save that is under way has been published."""
        if self._pending:
            try:
                self._finish(self._pending)
            except DiskError:
                self._pending = None  # It is reported, and its thread has ended.
                raise
            self._saved_step, self._pending = self._pending.step, None

    def _finish(self, save: Save) -> None:
        try:
            save.finish()
        except DamagedFrozen as damage:
            self._frozen.recover(damage)
            save.again().finish()
