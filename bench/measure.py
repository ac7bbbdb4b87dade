"""Launches one side of a comparison and reads its losses, step time and peak memory."""

import json
import math
import multiprocessing
import os
import pkgutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.table import RANKS, WARM_UP_STEPS

LOSS_TOLERANCE = 1e-3
"""Relative. Adam turns the rounding of near-zero gradients into whole steps."""
MACOS = sys.platform == "darwin"


class Failed(Exception):
    """A comparison gave no valid result."""


@dataclass(frozen=True)
class Measurement:
    losses: list[float]
    step_seconds: float
    """The median after the warm-up."""
    peak_bytes: int
    """The larger rank's peak resident size, from start to exit."""


def measure(program: Sequence[str], limit: float) -> Measurement:
    """Run `torchrun PROGRAM --run-dir DIR` on one thread for each rank, for at most `limit` s."""
    with tempfile.TemporaryDirectory(prefix="bench-run-") as run, tempfile.TemporaryFile() as log:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *(*program, "--run-dir", run),
        ]
        env = os.environ | {
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if MACOS else "lo",
        }
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as launcher:
            timer = threading.Timer(limit, os.kill, (launcher.pid, signal.SIGTERM))
            timer.start()
            try:
                # Its usage covers the workers that it has waited for.
                _, status, usage = os.wait4(launcher.pid, 0)
                late = timer.finished.is_set()
            finally:
                timer.cancel()
        if late:
            raise Failed(f"`{' '.join(program)}` did not finish within {limit:g} s")
        if status:
            log.seek(0)
            raise Failed(f"`{' '.join(program)}` failed:\n{log.read().decode(errors='replace')}")
        steps = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return Measurement(
        losses=[step["loss"] for step in steps],
        step_seconds=statistics.median(step["step_seconds"] for step in steps[WARM_UP_STEPS:]),
        peak_bytes=usage.ru_maxrss * (1 if MACOS else 1024),
    )


def check_losses(ours: Sequence[float], theirs: Sequence[float]) -> None:
    """A time counts only if both sides did the same work."""
    if len(ours) != len(theirs) or not all(
        math.isclose(a, b, rel_tol=LOSS_TOLERANCE) for a, b in zip(ours, theirs, strict=True)
    ):
        raise Failed(f"the losses differ:\n  ours {ours}\n  peer {theirs}")


def call_apart(function: str, *args: object) -> None:
    """Import and call `module:function` in a process of its own.

    A child's peak resident size starts from its parent's, so the one that measures must stay small.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_call, function, *args).result()


def _call(function: str, *args: object) -> None:
    pkgutil.resolve_name(function)(*args)
