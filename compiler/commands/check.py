"""`shardwright check`."""

import math
import signal
import sys
from pathlib import Path

from shardwright.compiler.commands import Parser


def main(prog: str, argv: list[str]) -> int:
    """train a few steps beside the plain model, and say where they first differ"""
    parser = Parser(
        prog=prog,
        description="Train a compiled program for a few steps beside the plain PyTorch model.",
        epilog="Exit status: 0 they agree; 1 they part, or the program fails; 2 wrong input.",
        allow_abbrev=False,
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder that compile wrote")
    parser.add_argument(
        "--dry",
        action="store_true",
        help="only walk each stage's step on meta tensors, and check its communication",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="default: 3")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if each rank can have a GPU"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="a step that takes longer has hung (default: from the plain model's time)",
    )
    arguments = parser.parse_args(argv)
    if vars(arguments).pop("dry"):
        for name in ("steps", "device", "timeout"):
            if getattr(arguments, name) is not None:
                parser.error(f"--dry trains nothing, so it takes no --{name}")
        return _dry(arguments.out)
    if arguments.steps is None:
        arguments.steps = 3
    if arguments.steps < 1:
        parser.error(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.timeout is not None and not 0 < arguments.timeout < math.inf:
        parser.error(f"--timeout must be a number above 0, not {arguments.timeout:g}")

    from shardwright.compiler.check.steps import check

    # SIGTERM's own action would leave the ranks running.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = check(**vars(arguments), say=lambda line: print(line, flush=True))
    finally:
        signal.signal(signal.SIGTERM, previous)
    if text := str(report):
        print(f"\n{text}", flush=True)
    if report.fault:
        print(f"\n{report.fault}", file=sys.stderr)
    return 1 if report.fault else 0


def _dry(out: Path) -> int:
    from shardwright.compiler.check.dry import dry_run

    if fault := dry_run(out, say=lambda line: print(line, flush=True)):
        print(f"\n{fault}", file=sys.stderr)
        return 1
    print("\nEvery stage communicates as the Program says.")
    return 0
