"""Launches a training program and reads its losses, step times and each rank's peak memory."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.rank import peak_file
from bench.table import WARM_UP_STEPS

ROOT = Path(__file__).resolve().parent.parent
LOSS_TOLERANCE = 1e-3
"""Relative. Adam turns the rounding of near-zero gradients into whole steps."""
POLL_SECONDS = 0.25


class Failed(Exception):
    """A benchmark gave no valid result, or missed its target."""


@dataclass(frozen=True)
class Program:
    arguments: Sequence[str]
    """What follows `python`. The program takes `--run-dir` and writes `metrics.jsonl` there."""
    ranks: int
    python: Path = Path(sys.executable)


@dataclass(frozen=True)
class Measurement:
    losses: list[float]
    seconds: list[float]
    """Of each step."""
    rank_peaks: list[int]
    """Each rank's peak resident bytes, from start to exit."""

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])

    @property
    def peak_bytes(self) -> int:
        return max(self.rank_peaks)


def measure(
    program: Program,
    folder: Path,
    limit: float,
    watch: Callable[[Path], None] = lambda metrics: None,
) -> Measurement:
    """Run each rank on one thread, for at most `limit` s, in a temporary run folder in `folder`.

    `watch` is called with the path of `metrics.jsonl` several times a second.
    """
    name = " ".join(program.arguments)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, tempfile.TemporaryFile() as log:
        metrics = Path(scratch, "run", "metrics.jsonl")
        metrics.parent.mkdir()
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={program.ranks}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *("--module", "bench.rank", scratch),
            *(str(program.python), *program.arguments, "--run-dir", str(metrics.parent)),
        ]
        env = environment(program.python)
        deadline = time.monotonic() + limit
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as launcher:
            try:
                while launcher.poll() is None:
                    if time.monotonic() > deadline:
                        raise Failed(f"`{name}` did not finish within {limit:g} s")
                    watch(metrics)
                    time.sleep(POLL_SECONDS)
            finally:
                launcher.terminate()  # torchrun passes it on to the ranks
                launcher.wait()
        if launcher.returncode:
            log.seek(0)
            raise Failed(f"`{name}` failed:\n{log.read().decode(errors='replace')}")
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
        peaks = [int(peak_file(Path(scratch), rank).read_text()) for rank in range(program.ranks)]
    return Measurement(
        losses=[math.nan if step["loss"] is None else step["loss"] for step in steps],
        seconds=[step["step_seconds"] for step in steps],
        rank_peaks=peaks,
    )


def environment(python: Path) -> dict[str, str]:
    """One thread, loopback, and what DeepSpeed needs to build its extensions beside `python`."""

    def prepend(name: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return os.environ | {
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": prepend("PYTHONPATH", ROOT),
        "PATH": prepend("PATH", python.parent),
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(python.parent.parent / "torch_extensions"),
    }


def check_losses(ours: Sequence[float], theirs: Sequence[float]) -> None:
    """A time counts only if both sides did the same work."""
    if len(ours) != len(theirs) or not all(
        math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(ours, theirs, strict=True)
    ):
        raise Failed(f"the losses differ:\n  ours {ours}\n  peer {theirs}")
