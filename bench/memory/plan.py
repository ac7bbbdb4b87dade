"""Each stage's peak resident memory beside the manifest's, in several layouts."""

import argparse
from dataclasses import dataclass

from bench.console import gigabytes, positive, print_table, progress
from bench.measure import Failed
from bench.memory.session import TOLERANCE, Session
from bench.table import WORKLOADS, Workload, zero
from shardwright.compiler import UserError


@dataclass(frozen=True)
class Case:
    workload: Workload
    overrides: tuple[str, ...]
    fresh: bool = False
    """The shipped Llama draws its weights; otherwise transformers' reads them from a file."""


STATE = WORKLOADS["memory"]
ACTIVATIONS = Workload(512, 8, 1408, sequence=512, micro_batch=4, global_batch=8)
ALL_ON_NVME = ("memory.offload.optimizer=nvme", "memory.offload.params=nvme")
CASES = {
    "zero0": Case(STATE, zero(0)),
    "zero1": Case(STATE, zero(1), fresh=True),
    "zero2": Case(STATE, zero(2)),
    "zero3": Case(STATE, zero(3)),
    "tp": Case(STATE, ("parallel.tp=2",)),
    "pp": Case(STATE, ("parallel.pp=2",), fresh=True),
    "bf16": Case(STATE, zero(2, "train.precision=bf16")),
    "cpu": Case(STATE, zero(2, "memory.offload.optimizer=cpu"), fresh=True),
    "nvme": Case(STATE, zero(3, *ALL_ON_NVME)),
    "long": Case(ACTIVATIONS, zero(3), fresh=True),
    "long-tp": Case(ACTIVATIONS, ("parallel.tp=2",), fresh=True),
    "long-pp": Case(ACTIVATIONS, ("parallel.pp=2",)),
    "long-bf16": Case(ACTIVATIONS, zero(1, "train.precision=bf16"), fresh=True),
    "long-recompute": Case(ACTIVATIONS, zero(0, "memory.recompute=full")),
}
COLUMNS = ("case", "weights", "stage", "plan GB", "peak GB", "empty GB", "ratio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=positive, default=2, help="in a launch (default 2)")


def run(session: Session, args: argparse.Namespace) -> None:
    rows, missed = [], []
    for name in args.cases:
        case = CASES[name]
        weights = "fresh" if case.fresh else "file"
        workload = session.resize(case.workload)
        try:
            stages = session.residency(workload, args.steps, case.overrides, fresh=case.fresh)
        except (Failed, UserError) as failure:
            progress(f"{name}: {failure}")
            rows.append([name, weights, "failed"])
            missed.append(name)
            continue
        progress(f"{name}: " + ", ".join(f"{stage.ratio:.2f}" for stage in stages))
        for index, stage in enumerate(stages):
            sizes = map(gigabytes, (stage.planned, stage.peak, stage.empty))
            rows.append([name, weights, str(index), *sizes, f"{stage.ratio:.2f}"])
        if not all(stage.as_planned for stage in stages):
            missed.append(name)

    print_table(COLUMNS, rows)
    print("The ratio is the larger rank's peak, less the empty program's, over the plan.")
    if missed:
        raise Failed(f"not within {TOLERANCE:.0%} of the plan: {', '.join(missed)}")
