"""`shardwright run`."""

from pathlib import Path

from shardwright.compiler.commands import Parser


def main(prog: str, argv: list[str]) -> int:
    """train a compiled program on this machine"""
    parser = Parser(
        prog=prog,
        usage="%(prog)s OUT [train.py's flags] [key=value ...]",
        description="Start every rank of a compiled program on this machine.",
        epilog=f"What follows OUT goes to its train.py: see `{prog} OUT --help`.",
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder that compile wrote")
    out = parser.parse_args(argv[:1]).out

    from shardwright.compiler.launch import run

    return run(out, argv[1:])
