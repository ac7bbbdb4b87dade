"""Measure the resident memory of compiled programs. A part exits with 1 if it misses its target."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.console import positive, print_machine, progress, unwind_on_sigterm
from bench.measure import Failed
from bench.memory import context, nvme, plan
from bench.memory.session import SIZES, Session
from shardwright.compiler import UserError

PARTS = {"plan": plan, "nvme": nvme, "context": context}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for name, part in PARTS.items():
        options = parts.add_parser(name, help=part.__doc__, description=part.__doc__)
        part.add_arguments(options)
        add = options.add_argument
        add("--size", nargs="+", type=size, default=[], metavar="NAME=N", help=", ".join(SIZES))
        add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides")
        add("--limit", type=positive, default=3600, help="seconds for a launch (default 3600)")
        add(
            "--folder",
            type=Path,
            default=Path("build"),
            help="on a disk; holds programs, state and checkpoints until the end (default build)",
        )
    return parser.parse_args()


def size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in SIZES:
        raise argparse.ArgumentTypeError(f"`{name}` is not one of {', '.join(SIZES)}")
    return name, positive(value)


def main() -> int:
    args = parse_arguments()
    unwind_on_sigterm()
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=args.folder.resolve()) as folder:
            print_machine()
            PARTS[args.part].run(Session(Path(folder), dict(args.size), args.set, args.limit), args)
    except UserError as error:
        progress(str(error))
        return 2
    except (Failed, OSError) as failure:
        progress(f"error: {failure}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
