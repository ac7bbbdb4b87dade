"""python -m bench.accuracy RUNS.yaml: predicted step times beside published ones."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from bench.accuracy.published import PublishedRun, read_runs
from bench.accuracy.scores import DISTINCT, fit, ordered_pairs
from shardwright.compiler import UserError, compile_program
from shardwright.compiler.config.schema import ClusterConfig
from shardwright.compiler.prediction import predict_step
from shardwright.ir.program import Program
from shardwright.ir.strategy import Strategy

_A100 = {"tflops": 312.0, "memory_gb_s": 2039.0, "intra_node_gb_s": 300.0}
CEILINGS = {
    "selene": _A100 | {"inter_node_gb_s": 200.0, "inter_node_ring_gb_s": 200.0},
    "jean-zay": _A100 | {"inter_node_gb_s": 50.0, "inter_node_ring_gb_s": 50.0},
}
"""The speeds that are fitted, each at most its nominal figure."""


@dataclass(frozen=True)
class Trial:
    run: PublishedRun
    program: Program
    strategy: Strategy
    cluster: ClusterConfig
    fits: bool

    @classmethod
    def of(cls, run: PublishedRun) -> "Trial":
        with tempfile.TemporaryDirectory() as folder:
            compiled = compile_program(run.config, [f"cluster={run.cluster}", f"out={folder}/out"])
        lowered, fits = compiled.lowered, compiled.manifest["fits"]
        return cls(run, lowered.program, lowered.strategy, compiled.config.cluster, fits)

    def at(self, speeds: dict[str, float]) -> "Trial":
        keys: dict[str, Any] = dict(speeds)
        keys |= dict.fromkeys(["bf16_tflops", "fp16_tflops"], keys.pop("tflops"))
        return replace(self, cluster=replace(self.cluster, **keys))

    def seconds(self) -> float:
        return predict_step(self.program, self.strategy, self.cluster).step_seconds


def fitted(trials: Sequence[Trial], cluster: str) -> list[Trial]:
    def ratios(speeds: dict[str, float]) -> list[float]:
        return [t.at(speeds).seconds() / t.run.seconds for t in trials if t.run.seconds]

    speeds = fit(ratios, CEILINGS[cluster])
    print(f"{cluster}:", ", ".join(f"{key} {speed:.4g}" for key, speed in speeds.items()))
    return [trial.at(speeds) for trial in trials]


def print_table(trials: Sequence[Trial]) -> None:
    print("| run | published, s | predicted, s | error | predicted to fit |\n|---|---|---|---|---|")
    timed, errors = [], []
    for trial in trials:
        run, seconds = trial.run, trial.seconds()
        times = f"out of memory | {seconds:.2f} |"
        if run.seconds:
            timed.append((run, seconds))
            errors.append(seconds / run.seconds - 1)
            times = f"{run.seconds:.2f} | {seconds:.2f} | {errors[-1]:+.1%}"
        print(f"| {run.name} | {times} | {'yes' if trial.fits else 'no'} |")
    if errors:
        print(f"\nMedian error of {len(errors)} runs: {median(map(abs, errors)):.1%}")
    pairs = ordered_pairs(timed)
    print(f"Pairs of a sweep over {DISTINCT:.0%} apart, in order: {sum(pairs)} of {len(pairs)}")
    for label, failed in (("ran out of memory and do not fit", True), ("ran and fit", False)):
        agree = [trial.fits != failed for trial in trials if trial.run.out_of_memory == failed]
        print(f"Runs that {label}: {sum(agree)} of {len(agree)}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS.yaml", help="see docs/cost.md")
    parser.add_argument("--only", default="", metavar="TEXT", help="runs with this in their id")
    parser.add_argument("--fit", action="store_true", help="first fit each cluster's speeds")
    arguments = parser.parse_args(argv)
    try:
        runs = [run for run in read_runs(arguments.runs) if arguments.only in run.name]
        if not runs:
            raise UserError(f"{arguments.runs} has no such run on an A100 cluster that we ship")
        trials = []
        for number, run in enumerate(runs, start=1):
            print(f"[{number}/{len(runs)}] {run.name}", file=sys.stderr)
            trials.append(Trial.of(run))
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    if arguments.fit:
        groups = {name: [t for t in trials if t.run.cluster == name] for name in CEILINGS}
        trials = [trial for name, group in groups.items() if group for trial in fitted(group, name)]
    print_table(trials)
    return 0


if __name__ == "__main__":
    sys.exit(main())
