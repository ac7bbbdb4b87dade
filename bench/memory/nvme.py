"""One rank trains 2 billion parameters with its weights and AdamW's state on disk."""

import argparse
import shutil
from pathlib import Path

from bench.console import gigabytes, positive, print_table
from bench.measure import Failed, measure
from bench.memory.plan import ALL_ON_NVME
from bench.memory.session import Session
from bench.prepare import launch_of
from bench.table import Workload

MODEL = Workload(2560, 28, 6912, sequence=64, micro_batch=1, global_batch=1, vocabulary=32000)
OVERRIDES = (*ALL_ON_NVME, "optimizer.lr=1e-5")  # there is no warm-up, so the rate is low
MOST_RESIDENT = 6 * 10**9
STATE_BYTES = 16
"""For each parameter: its value, its gradient and two moments."""
CHECKPOINT_BYTES = 12
MEMINFO = Path("/proc/meminfo")


class PageCache:
    """How far the machine's page cache grows from now until the last step ends.

    Resident size leaves the cache out, so a run could hide its state there.
    """

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._start = _meminfo("Cached")
        self.room = _meminfo("MemFree")
        self.growth = 0

    def sample(self, metrics: Path) -> None:
        cached = _meminfo("Cached")  # read first, so that it is from before the final save
        if not metrics.exists() or metrics.read_text().count("\n") < self._steps:
            self.growth = max(self.growth, cached - self._start)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=3, help="default 3")


def run(session: Session, args: argparse.Namespace) -> None:
    if not MEMINFO.exists():
        raise Failed(f"this part needs Linux, since it reads the page cache's size from {MEMINFO}")
    compiled = session.compile(session.resize(MODEL), args.steps, OVERRIDES)
    parameters, stages = compiled.manifest["parameters"], compiled.manifest["stages"]
    on_disk = sum(stage["disk_bytes"] for stage in stages)
    check_room(session.folder, on_disk + CHECKPOINT_BYTES * parameters)

    cache = PageCache(args.steps)
    measured = measure(launch_of(compiled), session.folder, session.limit, cache.sample)
    figures = {
        "parameters": f"{parameters:,}",
        "weights, gradients and moments, GB": gigabytes(STATE_BYTES * parameters),
        "planned on disk, GB": gigabytes(on_disk),
        "planned resident, GB": gigabytes(max(stage["resident_bytes"] for stage in stages)),
        "peak resident, GB": gigabytes(measured.peak_bytes),
        "free memory at launch, GB": gigabytes(cache.room),
        "growth of the page cache, GB": gigabytes(cache.growth),
        "steps, s": ", ".join(f"{seconds:.1f}" for seconds in measured.seconds),
        "losses": ", ".join(f"{loss:.4f}" for loss in measured.losses),
    }
    print_table(("figure", "value"), figures.items())
    if measured.peak_bytes > MOST_RESIDENT:
        raise Failed(f"the peak is above {gigabytes(MOST_RESIDENT)} GB")
    if args.steps > 1 and not measured.losses[-1] < measured.losses[0]:
        raise Failed("the loss on a repeated batch did not fall")


def check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise Failed(
            f"the state and the final checkpoint need {gigabytes(needed)} GB, but {folder.parent} "
            f"has {gigabytes(free)} GB free; pass --folder with another disk, or --size layers=N"
        )


def _meminfo(name: str) -> int:
    fields = dict(line.split(":") for line in MEMINFO.read_text().splitlines())
    return int(fields[name].removesuffix("kB")) * 1024
