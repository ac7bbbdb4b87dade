"""The longest sequence that fits a budget without recompute and with `auto`, each really run."""

import argparse
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from bench.console import gigabytes, positive, print_table, progress
from bench.measure import Failed
from bench.memory.session import TOLERANCE, Session
from bench.table import Workload
from shardwright.compiler import UserError

MODEL = Workload(256, 16, 704, sequence=64, micro_batch=1, global_batch=1)
"""Lengths are searched in multiples of its sequence."""
LEAST_GAIN = 4
COLUMNS = ("recompute", "longest", "plan GB", "measured GB", "ratio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--budget", default="560MiB", help="memory.budget (default 560MiB)")
    add("--longest", type=positive, default=2**15, help="where the search ends (default 32768)")


def run(session: Session, args: argparse.Namespace) -> None:
    model = session.resize(MODEL)
    candidates = range(model.sequence, args.longest + 1, model.sequence)
    rows, lengths, over = [], [], []
    for mode in ("none", "auto"):
        overrides = (f"memory.budget={args.budget}", f"memory.recompute={mode}")
        session.compile(model, 1, overrides)  # if even this is refused, the compiler says why
        length = longest(candidates, partial(fits, session, model, overrides))
        progress(f"memory.recompute={mode}: {length} tokens fit; running one step")
        stages = session.residency(replace(model, sequence=length), 1, overrides)
        stage = max(stages, key=lambda stage: stage.measured)
        sizes = map(gigabytes, (stage.planned, stage.measured))
        rows.append([mode, str(length), *sizes, f"{stage.ratio:.2f}"])
        lengths.append(length)
        if stage.ratio > 1 + TOLERANCE:
            over.append(mode)

    gain = lengths[1] / lengths[0]
    print_table(COLUMNS, rows)
    print("Measured is the peak resident memory, less the empty program's.")
    print(f"In {args.budget}, `auto` fits a sequence {gain:.2f} times as long.")
    if over:
        raise Failed(f"more than {TOLERANCE:.0%} above the plan: {', '.join(over)}")
    if gain < LEAST_GAIN:
        raise Failed(f"the gain is below {LEAST_GAIN}")


def fits(session: Session, model: Workload, overrides: Sequence[str], length: int) -> bool:
    try:
        session.compile(replace(model, sequence=length), 1, overrides)
    except UserError as error:
        if error.key != "memory.budget":
            raise
        return False
    return True


def longest(lengths: Sequence[int], fit: Callable[[int], bool]) -> int:
    """The last of the rising `lengths` that fits, given that the first does."""
    refused = bisect_left(lengths, True, lo=1, key=lambda length: not fit(length))
    if refused >= len(lengths):
        raise Failed("every length that was tried fits; raise --longest or lower --budget")
    return lengths[refused - 1]
