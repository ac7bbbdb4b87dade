"""Writing one checkpoint, at once or in the background.

The ranks meet in the file system, so that the work needs no collective and can run in a thread.
Each writes its file into a hidden folder, and then a receipt that lists the chunks. Rank 0 waits
for all receipts, writes the index, and renames the folder. A kill at any moment leaves a whole
checkpoint or a hidden folder, which the next start removes.
"""

import enum
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..errors import DiskError
from ..mesh import Mesh
from ..stores import Piece
from .checksums import write_checksums, write_summed
from .chunks import Chunk, write_chunks
from .files import partial_name, saving_to, sync_folder, write_file
from .folders import Retention, checkpoint_path
from .frozen import FrozenWeights
from .reader import RECORD, WITHOUT_ADAPTERS, CheckpointReader, DamagedCheckpoint

VISIBLE_WITHIN = 90.0
"""Seconds until a file that another machine wrote must show. NFS caches a listing for up to 60."""
LAST_WAIT = 5.0
"""Seconds for which a run that is failing waits for the other ranks' files."""
_POLL = 0.02


class _Progress(enum.IntEnum):
    """Of one rank's thread. The largest of all ranks' speaks for the save."""

    ENDED = 0
    PUBLISHING = 1
    WRITING = 2
    FAILED = 3


class Save:
    """All ranks make one for the same step, and each calls `finish`."""

    def __init__(
        self,
        mesh: Mesh,
        run: Path,
        pieces: Iterable[Piece],
        record: Mapping[str, Any],
        retention: Retention,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self.step: int = record["step"]
        self._mesh, self._run, self._pieces = mesh, run, pieces
        self._record, self._retention, self._frozen = record, retention, frozen
        self._final = checkpoint_path(run, self.step)
        self._partial = partial_name(self._final)
        self._thread: threading.Thread | None = None
        self._written: Future[None] = Future()
        self._published: Future[None] = Future()
        self._patience = math.inf
        """Seconds to wait for receipts: without end, while other ranks may still be writing."""

    def start(self) -> None:
        """Do the work in the background. The pieces must not change until it is finished."""
        self._thread = threading.Thread(target=self._work, name="checkpoint", daemon=True)
        self._thread.start()

    def can_finish(self) -> bool:
        """Whether the thread has failed on a rank, or `finish` would not wait. All ranks ask."""
        worst = self._mesh.max(self._progress())
        if worst == _Progress.PUBLISHING:
            self._patience = VISIBLE_WITHIN
        return worst in (_Progress.ENDED, _Progress.FAILED)

    def finish(self) -> None:
        """Returns once the checkpoint is published. A failure on any rank is raised on all."""
        try:
            with self._mesh.together():
                self._written.result() if self._thread else self._write()
            self._patience = VISIBLE_WITHIN
            with self._mesh.together():
                self._published.result() if self._thread else self._publish()
        except DiskError:
            self._end_thread(patience=0)
            shutil.rmtree(self._partial, ignore_errors=True)  # it may be what fills the disk
            self._mesh.max(0)  # torchrun would kill the others once one rank had left
            raise

    def again(self) -> "Save":
        """Another try, after `finish` has failed."""
        return Save(
            self._mesh, self._run, self._pieces, self._record, self._retention, self._frozen
        )

    def leave(self) -> BaseException | None:
        """Let the thread end, without communicating. Returns what went wrong on this rank."""
        self._end_thread(LAST_WAIT)
        stages = (stage for stage in (self._written, self._published) if stage.done())
        return next((error for stage in stages if (error := stage.exception())), None)

    def _progress(self) -> _Progress:
        if not self._written.done():
            return _Progress.WRITING
        if self._written.exception():
            return _Progress.FAILED
        return _Progress.ENDED if self._published.done() else _Progress.PUBLISHING

    def _end_thread(self, patience: float) -> None:
        self._patience = patience
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        if _settle(self._written, self._write):
            _settle(self._published, self._publish)

    def _write(self) -> None:
        with saving_to(self._partial):
            chunks = write_chunks(self._partial, self._mesh.rank, self._pieces)
            chunks += self._frozen.add_to(self._partial) if self._frozen else []
            write_file(self._receipt(self._mesh.rank), json.dumps(chunks).encode())

    def _publish(self) -> None:
        if self._mesh.rank != 0:
            return
        from .storage import write_index

        partial, record = self._partial, {"version": WITHOUT_ADAPTERS, **self._record}
        with saving_to(partial):
            checksums = write_index(partial, self._collect_chunks())
            checksums |= write_summed(partial / RECORD, json.dumps(record, indent=1).encode())
            write_checksums(partial, checksums)
            try:  # Older checkpoints must not make way for one that does not open.
                CheckpointReader(partial)
            except DamagedCheckpoint as error:
                raise OSError(f"it does not open again: {error.__cause__}") from None
            sync_folder(partial)
            partial.rename(self._final)
            sync_folder(self._final.parent)
            self._retention.prune(self._run)

    def _collect_chunks(self) -> list[Chunk]:
        receipts = [self._receipt(rank) for rank in range(self._mesh.size)]
        waited = 0.0
        while missing := self._missing(receipts):
            if waited >= self._patience:
                raise DiskError(
                    f"the checkpoint of step {self.step} lacks the part of rank {missing[0]}",
                    at=str(self._final.parent),
                    note="that rank has stopped, or writes to another disk",
                )
            time.sleep(_POLL)
            waited += _POLL * math.isfinite(self._patience)
        chunks = [Chunk(*row) for receipt in receipts for row in json.loads(receipt.read_bytes())]
        for receipt in receipts:
            receipt.unlink()
        return chunks

    def _missing(self, receipts: list[Path]) -> list[int]:
        present = set(os.listdir(self._partial))
        return [rank for rank, receipt in enumerate(receipts) if receipt.name not in present]

    def _receipt(self, rank: int) -> Path:
        return self._partial / f"rank-{rank}.json"


def _settle(future: Future[None], task: Callable[[], None]) -> bool:
    try:
        task()
        future.set_result(None)
    except BaseException as error:  # noqa: BLE001 (the main thread raises it)
        future.set_exception(error)
    return future.exception() is None


def write_checkpoint(
    mesh: Mesh, run: Path, pieces: Iterable[Piece], record: Mapping[str, Any], *, keep: int
) -> None:
    """Called by all ranks. The folder gets its name once it is whole; only then do old ones go."""
    Save(mesh, run, pieces, record, Retention(keep)).finish()
