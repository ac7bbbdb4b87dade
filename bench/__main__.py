"""Measure our step and memory beside peers. The sides take turns, so a drift hits them alike."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from bench.console import (
    gigabytes,
    positive,
    print_machine,
    print_table,
    progress,
    unwind_on_sigterm,
)
from bench.measure import Failed, Measurement, Program, check_losses, environment, measure
from bench.prepare import compile_ours, launch_of, write_inputs
from bench.table import PEERS, RANKS, WARM_UP_STEPS, WORKLOADS
from shardwright.compiler import UserError

Round = dict[str, Measurement]
"""What `ours` and each peer beside it measured."""
COLUMNS = (
    *("workload", "peer", "ours s", "peer s", "speed-up", "range"),
    *("ours GB", "peer GB", "memory ratio"),
)
FAILED = "failed"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["comm", "memory"])
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--rounds", type=positive, help="launches of each side (default 3 for comm, otherwise 1)")
    add("--steps", type=positive, default=3, help="timed steps in a launch (default 3)")
    add("--limit", type=positive, default=600, help="seconds that a launch may take (default 600)")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for our side")
    add(
        "--peers-python",
        type=lambda text: Path(text).absolute(),
        default=sys.executable,
        metavar="PYTHON",
        help="the interpreter that has the peers (default: this one)",
    )
    return parser.parse_args()


def set_up_peers(python: Path, peers: Sequence[str]) -> None:
    """Build the peers' extensions now: a compiler started by a rank would count in its peak."""

    def run(*arguments: str) -> str:
        try:
            return subprocess.check_output(
                [python, *arguments], env=environment(python), stderr=subprocess.STDOUT, text=True
            )
        except OSError as error:
            cause = error.strerror
        except subprocess.CalledProcessError as error:
            cause = error.output
        raise Failed(
            f"{python} cannot run the peers:\n{cause}\n"
            "`make bench` installs them, and DeepSpeed needs a C++ compiler; --peers picks others"
        )

    theirs = run("-c", "from importlib.metadata import version; print(version('torch'))").strip()
    if theirs != version("torch"):
        raise Failed(f"{python} has torch {theirs}; install ours there, {version('torch')}")
    for module in {module for peer in peers if (module := PEERS[peer].build)}:
        progress(f"preparing {module}")
        run("-m", module)


def compare(
    workload: str, peers: Sequence[str], folder: Path, args: argparse.Namespace
) -> list[Round]:
    """Rounds of one layout of ours and the peers that shard like it."""
    steps = WARM_UP_STEPS + args.steps
    overrides = [*PEERS[peers[0]].ours, *args.set]
    sides = [("ours", launch_of(compile_ours(folder, WORKLOADS[workload], steps, overrides)))]
    for peer in peers:
        arguments = ["-m", "bench.peer", peer, workload, str(folder), str(steps)]
        sides.append((peer, Program(arguments, RANKS, args.peers_python)))
    rounds = []
    for number in range(1, (args.rounds or WORKLOADS[workload].rounds) + 1):
        measured = {side: measure(program, folder, args.limit) for side, program in sides}
        figures = (
            f"{side} {m.step_seconds:.3f} s, {gigabytes(m.peak_bytes)} GB"
            for side, m in measured.items()
        )
        progress(f"{workload}, round {number}: {'; '.join(figures)}")
        for peer in peers:
            check_losses(measured["ours"].losses, measured[peer].losses)
        rounds.append(measured)
        sides.reverse()
    return rounds


def summarize(rounds: Sequence[Round], peer: str) -> list[str]:
    sides = [[measured[side] for measured in rounds] for side in ("ours", peer)]
    ratios = [r[peer].step_seconds / r["ours"].step_seconds for r in rounds]
    our_peak, peer_peak = (max(m.peak_bytes for m in side) for side in sides)
    return [
        *(f"{statistics.median(m.step_seconds for m in side):.3f}" for side in sides),
        f"{statistics.median(ratios):.2f}x",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        gigabytes(our_peak),
        gigabytes(peer_peak),
        f"{our_peak / peer_peak:.2f}",
    ]


def rows_of(workload: str, args: argparse.Namespace) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        write_inputs(folder, WORKLOADS[workload], WARM_UP_STEPS + args.steps)
        chosen = (peer for peer in PEERS if peer in args.peers)
        for _, group in groupby(chosen, lambda peer: PEERS[peer].ours):
            peers = list(group)
            try:
                rounds = compare(workload, peers, folder, args)
            except (Failed, UserError) as failure:
                progress(f"{workload} beside {' and '.join(peers)}: {failure}")
                yield from ([workload, peer, FAILED] for peer in peers)
            else:
                yield from ([workload, peer, *summarize(rounds, peer)] for peer in peers)


def main() -> int:
    args = parse_arguments()
    unwind_on_sigterm()
    try:
        set_up_peers(args.peers_python, args.peers)
    except Failed as failure:
        progress(f"error: {failure}")
        return 2
    rows = [row for workload in args.workloads for row in rows_of(workload, args)]
    print_table(COLUMNS, rows)
    print("Speed-up is the peer's step time over ours: the median and range of the rounds.")
    print("GB is the larger rank's peak resident memory, and its ratio is ours over the peer's.")
    print_machine()
    return int(any(FAILED in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
