"""What rank 0 reports of each step: a line in metrics.jsonl, and progress on the screen."""

import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import DiskError

QUIET_SECONDS = 30
"""Without a progress bar, the longest time between two lines, unless a step takes longer."""


class Metrics:
    """Opens the file of a run that has done `step` of its `steps`.

    The lines of later steps are dropped, or moved to the file `undone`.
    """

    def __init__(self, path: Path, step: int, steps: int, undone: Path | None = None) -> None:
        self._path = path
        self._first_step = step + 1
        self._steps = steps
        self._bar: Any = None
        self._printed_at = time.monotonic()
        self.first_loss: float | None = None
        self.last_loss: float | None = None
        self.skipped = 0

        # Steps after the checkpoint will be taken again, and a kill may have torn the last line.
        with path.open("a+b") as file:
            file.seek(0)
            kept = 0
            for text in file:
                line = _parse(text)
                if not text.endswith(b"\n") or (line and line["step"] > step):
                    break
                if line:
                    self._note(line)
                kept += len(text)
            if undone:
                file.seek(kept)
                with undone.open("ab") as later:
                    later.writelines(text for text in file if _parse(text))
            file.truncate(kept)

    def write(self, line: Mapping[str, Any]) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        finite = {key: value if math.isfinite(value) else None for key, value in line.items()}
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(finite) + "\n")
        except OSError as error:
            raise DiskError(
                f"cannot record step {line['step']}: {error.strerror or error}",
                at=str(self._path),
                help="make room, and start again to go on from the last checkpoint",
            ) from None
        self._note(finite)
        self._show(line)

    def say(self, message: str) -> None:
        """Print a line without breaking the progress bar."""
        if self._bar is None:
            print(message, flush=True)
        else:
            self._bar.write(message)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _note(self, line: Mapping[str, Any]) -> None:
        self.skipped += bool(line.get("skipped"))
        if (loss := line["loss"]) is not None:
            self.last_loss = loss
            if self.first_loss is None:
                self.first_loss = loss

    def _show(self, line: Mapping[str, Any]) -> None:
        step = line["step"]
        figures = (
            f"loss {line['loss']:.4f}  grad_norm {line['grad_norm']:.3g}  lr {line['lr']:.3g}  "
            f"{line['tokens_per_second']:,.0f} tokens/s"
        )
        if "mfu" in line:
            figures += f"  MFU {line['mfu']:.1%}"
        if "eval_loss" in line:
            figures += f"  eval_loss {line['eval_loss']:.4f}"
        if line.get("skipped"):
            scale = line.get("loss_scale")
            figures += f"  skipped at scale {scale:g}" if scale else "  skipped"
        if step == self._first_step:
            self._bar = _progress_bar(step - 1, self._steps)
        if self._bar is not None:
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update()
        elif (
            step in (self._first_step, self._steps)
            or "eval_loss" in line
            or step % max(1, self._steps // 20) == 0
            or time.monotonic() - self._printed_at > QUIET_SECONDS
        ):
            self.say(f"step {step}/{self._steps}  {figures}")
            self._printed_at = time.monotonic()


def last_step(path: Path) -> int:
    """The last that a metrics file records, or 0."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return max((line["step"] for line in map(_parse, file) if line), default=0)


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        return json.loads(text) if text.endswith(b"\n") else None
    except ValueError:
        return None


def _progress_bar(done: int, total: int) -> Any:
    """A bar on a terminal, where tqdm is installed; otherwise None."""
    if not sys.stderr.isatty():
        return None
    try:
        from tqdm import tqdm
    except ImportError:
        return None
    return tqdm(initial=done, total=total, unit="step", dynamic_ncols=True)
