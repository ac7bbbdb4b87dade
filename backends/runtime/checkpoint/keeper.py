"""Where a run starts from, and when it saves."""

from pathlib import Path

from ..errors import UsageError, writing_to
from ..initial import InitialWeights
from ..launch import Options
from ..mesh import Mesh
from ..state import State
from .folders import (
    CheckpointReader,
    list_checkpoints,
    open_newest,
    tidy_checkpoints,
    write_checkpoint,
)


class Checkpoints:
    """All ranks call each method together."""

    def __init__(self, mesh: Mesh, state: State, options: Options) -> None:
        self._mesh, self._state, self._options = mesh, state, options
        self._folder = options.run_dir
        self._saved_step: int | None = None

    def start(self) -> None:
        """Resume from the newest whole checkpoint, or else read the starting weights."""
        mesh, state, options = self._mesh, self._state, self._options
        with mesh.together():
            checkpoint, damaged = open_newest(self._folder)
            for error in damaged:
                mesh.print(f"warning: {error.message}; passing over it")
            if checkpoint:
                notes = state.restore(checkpoint, allow_data_change=options.allow_data_change)
                mesh.print("\n  ".join([f"Resuming from {checkpoint.path}", *notes]))
                self._saved_step = state.step
            initial = InitialWeights(options.program, state.settings)
            state.model.initialise(initial, resuming=checkpoint is not None)
        newest = mesh.max(state.step)
        with mesh.together():
            if state.step != newest:
                raise UsageError(
                    f"rank {mesh.rank} cannot see the checkpoint of step {newest}",
                    at=str(self._folder),
                    help="pass --run-dir with a folder that all machines share",
                )
        with mesh.together():
            if mesh.rank == 0:
                with writing_to(self._folder):
                    tidy_checkpoints(self._folder, state.step)

    def after_step(self, eval_loss: float | None) -> None:
        """Save, if that is due."""
        every = self._state.settings["checkpoint"]["every"]
        if every and self._state.step % every == 0:
            self.save()

    def save(self) -> None:
        """Returns once the present step's checkpoint is published."""
        state = self._state
        if self._saved_step != state.step:
            keep = state.settings["checkpoint"]["keep"]
            write_checkpoint(self._mesh, self._folder, state.pieces(), state.record(), keep=keep)
            self._saved_step = state.step

    def roll_back(self, to: int) -> int | None:
        """Restore the newest whole checkpoint at or before step `to`, and return its step."""
        mesh, state = self._mesh, self._state
        saved = [path for step, path in list_checkpoints(self._folder).items() if step <= to]
        if not saved:
            return None
        with mesh.together():
            state.restore(CheckpointReader(saved[-1]), allow_data_change=True)
            for bucket in state.model.buckets:
                bucket.round_masters()
        with mesh.together():
            if mesh.rank == 0:
                tidy_checkpoints(self._folder, state.step)
        self._saved_step = state.step
        return state.step

    def close(self) -> None:
        """Wait for a background save. It does not communicate, so it is safe on every way out."""

    @property
    def newest(self) -> Path | None:
        """The checkpoint that this run last saved, or resumed from."""
        step = self._saved_step
        return None if step is None else list_checkpoints(self._folder)[step]
