"""Copies of the metrics for TensorBoard and Weights & Biases. Rank 0 alone writes them."""

import sys
import uuid
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import UsageError


class _TensorBoard:
    name = "TensorBoard"

    def __init__(self, run: Path, step: int) -> None:
        self._folder = run / "tensorboard"
        self._open(step)

    def write(self, line: Mapping[str, Any]) -> None:
        for key, value in line.items():
            if key != "step":
                self._writer.add_scalar(key, float(value), line["step"])

    def rewind(self, step: int) -> None:
        self.close(failed=False)
        self._open(step)

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what earlier files hold from `purge_step` on.
        self._writer = SummaryWriter(str(self._folder), purge_step=step + 1, flush_secs=30)


class _WeightsAndBiases:
    name = "Weights & Biases"

    def __init__(self, run: Path, step: int, project: str, config: Mapping[str, Any]) -> None:
        import wandb

        identity = run / "wandb" / "run-id"
        if step == 0 or not identity.exists():
            identity.parent.mkdir(exist_ok=True)
            identity.write_text(uuid.uuid4().hex[:12], encoding="ascii")
        name = identity.read_text(encoding="ascii").strip()
        self._run = wandb.init(project=project, id=name, resume="allow", dir=str(run))
        self._run.config.update(dict(config), allow_val_change=True)
        # Its own step cannot go back, so it would drop the steps that a resumed run takes again.
        self._run.define_metric("*", step_metric="step")

    def write(self, line: Mapping[str, Any]) -> None:
        self._run.log(dict(line))

    def rewind(self, step: int) -> None:
        """Its history cannot be cut: both tries at a step stay."""

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


_Board = _TensorBoard | _WeightsAndBiases


def require_boards(options: Mapping[str, Any]) -> None:
    """Refuse one that is asked for and missing, before the weights are read."""
    for package in ("tensorboard", "wandb"):
        if options[package] and not find_spec(package):
            raise UsageError(
                f"{package} is not installed",
                at=f"monitor.{package}",
                help=f"run `pip install {package}`, or pass monitor.{package}=null",
            )


class Boards:
    """Once training is under way, a board that fails is dropped and the run goes on."""

    def __init__(self) -> None:
        self._boards: list[_Board] = []

    def open(self, run: Path, step: int, config: Mapping[str, Any]) -> None:
        """`config` has the settings by their dotted keys."""
        wanted, project = config["monitor.tensorboard"], config["monitor.wandb"]
        if wanted or (wanted is None and find_spec("tensorboard")):
            self._add("monitor.tensorboard", bool(wanted), lambda: _TensorBoard(run, step))
        if project:
            self._add("monitor.wandb", True, lambda: _WeightsAndBiases(run, step, project, config))

    def write(self, line: Mapping[str, Any]) -> None:
        self._each(lambda board: board.write(line))

    def rewind(self, step: int) -> None:
        self._each(lambda board: board.rewind(step))

    def close(self, failed: bool) -> None:
        self._each(lambda board: board.close(failed))
        self._boards = []

    def _add(self, key: str, is_required: bool, start: Callable[[], _Board]) -> None:
        try:
            self._boards.append(start())
        except Exception as error:  # noqa: BLE001 (another package's, of any kind)
            if is_required:
                message = f"logging cannot start: {error}"
                raise UsageError(message, at=key, help=f"mend that, or pass {key}=null") from None
            print(f"warning: {key} is off, since it cannot start: {error}", file=sys.stderr)

    def _each(self, action: Callable[[_Board], None]) -> None:
        for board in list(self._boards):
            try:
                action(board)
            except Exception as error:  # noqa: BLE001 (another package's, of any kind)
                self._boards.remove(board)
                print(f"warning: logging to {board.name} has stopped: {error}", file=sys.stderr)
