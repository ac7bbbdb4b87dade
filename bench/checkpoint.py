"""How long a save holds training up, beside a plain copy, and how much memory `export` takes."""

import argparse
import importlib
import multiprocessing
import re
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from bench.console import positive, print_machine, print_table
from shardwright.compiler import compile_program
from shardwright.compiler import export as exporting

_MB = 10**6


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoint", description=__doc__)
    parser.add_argument("--hidden", type=positive, default=768, help="a multiple of 64")
    parser.add_argument("--layers", type=positive, default=8)
    parser.add_argument("--saves", type=positive, default=5, help="of each kind")
    parser.add_argument("--shard-mb", type=positive, default=50, help="for export; it uses 4 GiB")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to test")
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)
    flags.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        out = Path(folder, "program").resolve()
        manifest = _compile(out, flags.hidden, flags.layers, flags.saves)
        state, weights = manifest["stages"][0]["snapshot_bytes"], 4 * manifest["parameters"]
        seconds = {
            "plain copy": _copies(state, flags.saves),
            "background save": _stalls(out, "--run-dir", str(out / "background")),
            "blocking save": _stalls(out, "checkpoint.background=false"),
        }
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            used = fresh.apply(_export_bytes, (out, flags.shard_mb * _MB))
    print_table(
        [f"{state / _MB:.0f} MB of state", "median, ms", "least", "most"],
        (
            [name, *(f"{1000 * pick(times):.0f}" for pick in (statistics.median, min, max))]
            for name, times in seconds.items()
        ),
    )
    print(
        f"Exporting {weights / _MB:.0f} MB in shards of {flags.shard_mb} MB "
        f"took {used / _MB:.0f} MB of memory."
    )
    print_machine()


def _compile(out: Path, hidden: int, layers: int, steps: int) -> dict[str, Any]:
    sizes = {"hidden": hidden, "layers": layers, "heads": hidden // 64, "ffn": 3 * hidden}
    conf = {
        "model": {"spec": "llama", "args": {**sizes, "vocab": 512}},
        "train": {"steps": steps, "seq_len": 8},
        "checkpoint": {"every": 1, "keep": 1},
        "cluster": {"device": "cpu"},
        "out": str(out),
    }
    return compile_program(conf).manifest


def _copies(size: int, count: int) -> list[float]:
    source, target = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - started)
    return seconds


def _stalls(out: Path, *flags: str) -> list[float]:
    """Train here, on one rank. Each save ends before the next step, as at any usual interval."""
    seconds = []
    with patch.object(sys, "path", [str(out), *sys.path]), redirect_stdout(sys.stderr):
        keeper = importlib.import_module("runtime.checkpoint.keeper").Checkpoints
        after_step = keeper.after_step

        def timed(self: Any, eval_loss: float | None) -> None:
            started = time.perf_counter()
            after_step(self, eval_loss)
            seconds.append(time.perf_counter() - started)
            self.save()

        with patch.object(keeper, "after_step", timed):
            runpy.run_path(str(out / "train.py"))["main"](["--device", "cpu", *flags])
    return seconds


def _export_bytes(out: Path, shard_bytes: int) -> int:
    """How far it raises the resident memory of a process that has imported what it needs."""
    importlib.import_module("torch.distributed.checkpoint")
    before = _status("VmRSS")
    with patch.object(exporting, "SHARD_BYTES", shard_bytes):
        exporting.export(out, out / "export")
    return _status("VmHWM") - before


def _status(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


if __name__ == "__main__":
    main()
