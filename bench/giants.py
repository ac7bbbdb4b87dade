"""What the large recipes cost to compile, beside the demo: `python -m bench.giants [CASE ...]`.

A case is a recipe's name, with any overrides after it in the same argument.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

RECIPES = (
    "bloom-176b",
    "mt-nlg-530b",
    "gpt3-175b",
    "llama3-8b",
    "llama3-8b-128k",
    "llama3-70b",
    "llama3-405b",
    "mixtral-8x7b",
)


class Cost(NamedTuple):
    seconds: float
    """CPU time, which other work on the machine disturbs less than the clock's."""
    memory: int
    """The peak resident size, in the system's unit."""


def measure(*arguments: str) -> Cost:
    """Run a `shardwright` command in a process of its own."""
    command = [sys.executable, "-m", "shardwright.compiler.cli", *arguments]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(sys.executable, command, os.environ, file_actions=quiet), 0
    )
    if status:
        raise SystemExit(f"shardwright {' '.join(arguments)} failed")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)


def emitted_lines(out: Path) -> int:
    files = (path for path in out.rglob("*.py") if path.relative_to(out).parts[0] != "runtime")
    return sum(len(path.read_bytes().splitlines()) for path in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=RECIPES)
    parser.add_argument("--dry", action="store_true", help="also run and time `check --dry`")
    arguments = parser.parse_args()
    print("| case | CPU seconds | time / demo | memory / demo | lines | dry run, CPU seconds |")
    print("|---|---|---|---|---|---|")
    demo = None
    for case in ("demo", *arguments.cases):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "program"
            cost = measure("compile", *f"conf={case}".split(), f"out={out}")
            demo = demo or cost
            dry = f"{measure('check', str(out), '--dry').seconds:.0f}" if arguments.dry else ""
            ratios = f"{cost.seconds / demo.seconds:.1f} | {cost.memory / demo.memory:.2f}"
            row = f"`{case}` | {cost.seconds:.1f} | {ratios} | {emitted_lines(out):,} | {dry}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
