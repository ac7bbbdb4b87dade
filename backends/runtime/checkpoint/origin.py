"""What a run starts from: its own newest checkpoint, `checkpoint.load` or `checkpoint.init_from`.

A restart repeats the command, so either key must take effect only once. RUN/origin.json names
those that have.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from .files import write_file
from .folders import list_checkpoints, run_folder
from .reader import INDEX, RECORD, CheckpointReader
from .search import Search

ORIGIN = "origin.json"
_VERSION = 1


class Start(NamedTuple):
    checkpoint: CheckpointReader | None = None
    is_own: bool = False
    """Whether it is one of this run's checkpoints."""
    weights_only: bool = False


class Origin:
    """All ranks make it and call `choose` together."""

    def __init__(self, search: Search, run: Path, options: Mapping[str, Any]) -> None:
        self._search, self._run = search, run.resolve()
        paths = {key: options[key] for key in ("load", "init_from") if options[key]}
        self._paths = {key: run_folder(Path(path)).resolve() for key, path in paths.items()}
        if self._paths.get("load") == self._run:  # which is what a run does anyway
            del self._paths["load"]
        self._has_checkpoints = bool(search.mesh.max(len(list_checkpoints(run))))
        with search.mesh.together():
            self._applied = self._read() if self._has_checkpoints and self._paths else {}

    @property
    def is_loading(self) -> bool:
        """Whether `checkpoint.load` takes effect in this start."""
        return "load" in self._new()

    def _new(self) -> list[str]:
        return [key for key in self._paths if self._applied.get(key) != self._name(key)]

    def choose(self) -> Start:
        new = self._new()
        for key in new:
            if self._has_checkpoints and not (key == "load" and self._is_own(key)):
                raise UsageError(
                    f"the run folder has checkpoints that do not come from checkpoint.{key}",
                    at=str(self._run),
                    note=f"checkpoint.{key} is {self._paths[key]}",
                    help=f"pass --run-dir for a new run, or checkpoint.{key}=null to resume this",
                )
        for unused in (key for key in self._paths if key not in new[:1]):
            reason = "checkpoint.load comes first" if unused in new else "this run started from it"
            self._search.mesh.print(f"Not reading checkpoint.{unused}: {reason}.")
        if new:
            key = new[0]
            return Start(self._open(key), self._is_own(key), weights_only=key == "init_from")
        newest = self._newest(self._run, weights_only=False)
        return Start(newest, is_own=newest is not None)

    def write(self) -> None:
        """On one rank, once no checkpoint is left that is later than the start."""
        applied = self._applied | {key: self._name(key) for key in self._paths}
        if applied != self._applied:
            write_file(self._run / ORIGIN, json.dumps({"version": _VERSION, **applied}).encode())
        elif not self._has_checkpoints:
            (self._run / ORIGIN).unlink(missing_ok=True)

    def _open(self, key: str) -> CheckpointReader:
        path, search, weights_only = self._paths[key], self._search, key == "init_from"
        if search.mesh.max(int((path / RECORD).exists() or (path / INDEX).exists())):
            return search.open(path, weights_only=weights_only)
        if newest := self._newest(path, weights_only):
            return newest
        steps = ", ".join(map(str, list_checkpoints(path.parent.parent)))
        raise UsageError(
            f"there is no checkpoint in {path}" if path.exists() else f"{path} does not exist",
            at=f"checkpoint.{key}",
            note=f"that run's saved steps are {steps}" if steps else None,
            help="name RUN/checkpoints/step-N, or RUN for its newest; for safetensors, use "
            "model.weights",
        )

    def _newest(self, run: Path, weights_only: bool) -> CheckpointReader | None:
        """A run with nothing but damaged checkpoints must not pass for a new one."""
        newest = self._search.newest(run, weights_only=weights_only)
        if newest is None and self._search.damaged:
            raise next(iter(self._search.damaged.values()))
        return newest

    def _is_own(self, key: str) -> bool:
        return self._paths[key].parent == (self._run / "checkpoints").resolve()

    def _name(self, key: str) -> str:
        """It outlasts the checkpoint, which may be pruned, and a move of the run folder."""
        return self._paths[key].name if self._is_own(key) else str(self._paths[key])

    def _read(self) -> dict[str, str]:
        try:
            applied = dict(json.loads((self._run / ORIGIN).read_bytes()))
            if (version := applied.pop("version", None)) != _VERSION:
                raise ValueError(f"it has format {version}, but this program reads {_VERSION}")
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"cannot tell what this run started from: {error}",
                at=str(self._run / ORIGIN),
                help="pass checkpoint.load=null checkpoint.init_from=null to resume it",
            ) from None
        return applied
