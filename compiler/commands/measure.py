"""`shardwright measure`."""

import os
import shlex
import sys
from pathlib import Path

from shardwright.compiler.commands import Parser
from shardwright.ir.diagnostics import UserError


def main(prog: str, argv: list[str]) -> int:
    """measure this machine's speeds into a cluster file"""
    parser = Parser(prog=prog, description="Measure this machine for the cost model.")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new .yaml file")
    parser.add_argument("--ranks", type=int, metavar="N", help="default: every GPU, or 2")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    arguments = parser.parse_args(argv)
    out = arguments.out
    if arguments.ranks is not None and arguments.ranks < 1:
        parser.error("--ranks must be at least 1")
    if out.suffix != ".yaml":
        raise UserError(f"a cluster file ends in .yaml, and {out} does not")
    if os.path.lexists(out):
        raise UserError(f"{out} exists already", help="remove it, or name another file")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise UserError(f"{out.parent} is not a folder that can be written to")

    import torch

    from shardwright.compiler.measure import measure_machine

    gpus = torch.cuda.device_count()
    device = arguments.device or ("cuda" if gpus else "cpu")
    ranks = arguments.ranks or (max(1, gpus) if device == "cuda" else 2)
    if device == "cuda" and ranks > gpus:
        raise UserError(
            f"each rank needs a GPU, and this machine has {gpus}",
            help="use fewer --ranks, or --device cpu",
        )
    print("Measuring; keep the machine otherwise idle.", flush=True)
    if (failure := measure_machine(out, ranks, device)) is not None:
        print(failure, file=sys.stderr)
        return 1
    print(
        f"{out.read_text()}\nWrote {out}. Compile with cluster={shlex.quote(str(out.absolute()))}"
    )
    return 0
