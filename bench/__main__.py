"""Time our step beside its peers. The sides take turns, so a drift of the machine hits both."""

import argparse
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from bench.measure import Failed, Measurement, call_apart, check_losses, measure
from bench.table import PEERS, RANKS, WARM_UP_STEPS, WORKLOADS

Round = dict[str, Measurement]
"""What `ours` and the `peer` measured."""
COLUMNS = ("workload", "peer", "ours s", "peer s", "speed-up", "range", "ours GB", "peer GB")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["comm", "compute", "memory"])
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--rounds", type=positive, default=3, help="launches of each side (default 3)")
    add("--steps", type=positive, default=5, help="timed steps in a launch (default 5)")
    add("--limit", type=positive, default=600, help="seconds that a launch may take (default 600)")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for our side")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def compare(workload: str, peer: str, folder: Path, args: argparse.Namespace) -> list[Round]:
    steps, out = WARM_UP_STEPS + args.steps, folder / f"beside-{peer}"
    overrides = [*PEERS[peer].ours, *args.set]
    call_apart("bench.prepare:compile_ours", folder, WORKLOADS[workload], steps, overrides, out)
    sides = [
        ("ours", [str(out / "train.py"), "--device", "cpu"]),
        ("peer", ["--module", "bench.peer", peer, workload, str(folder), str(steps)]),
    ]
    rounds = []
    for number in range(1, args.rounds + 1):
        measured = {side: measure(program, args.limit) for side, program in sides}
        check_losses(measured["ours"].losses, measured["peer"].losses)
        times = ", ".join(f"{side} {m.step_seconds:.3f} s" for side, m in measured.items())
        print(f"{workload} beside {peer}, round {number}: {times}", file=sys.stderr)
        rounds.append(measured)
        sides.reverse()
    return rounds


def summarize(rounds: Sequence[Round]) -> list[str]:
    sides = [[measured[side] for measured in rounds] for side in ("ours", "peer")]
    ratios = [r["peer"].step_seconds / r["ours"].step_seconds for r in rounds]
    return [
        *(f"{statistics.median(m.step_seconds for m in side):.3f}" for side in sides),
        f"{statistics.median(ratios):.2f}x",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        *(f"{max(m.peak_bytes for m in side) / 1e9:.2f}" for side in sides),
    ]


def main() -> int:
    args = parse_arguments()
    results, status = Table(*COLUMNS, box=box.MARKDOWN), 0
    for workload in args.workloads:
        with tempfile.TemporaryDirectory(prefix="bench-") as name:
            folder = Path(name)
            steps = WARM_UP_STEPS + args.steps
            call_apart("bench.prepare:write_inputs", folder, WORKLOADS[workload], steps)
            for peer in args.peers:
                try:
                    cells = summarize(compare(workload, peer, folder, args))
                except Failed as failure:
                    print(f"error: {workload} beside {peer}: {failure}", file=sys.stderr)
                    cells, status = ["failed"], 1
                results.add_row(workload, peer, *cells)

    Console(width=100).print(results)
    print(f"Speed-up is the peer's step time over ours: median and range of {args.rounds} rounds.")
    print("GB is the larger rank's peak resident memory.")
    machine = f"{os.cpu_count()} {platform.machine()} cores"
    print(f"torch {version('torch')}, {RANKS} ranks of one thread over gloo, {machine}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
