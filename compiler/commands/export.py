"""`shardwright export`."""

from pathlib import Path

from shardwright.compiler.commands import Parser


def main(prog: str, argv: list[str]) -> int:
    """turn a checkpoint into safetensors"""
    parser = Parser(prog=prog, description="Write a run's weights as safetensors.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, such as OUT/run")
    parser.add_argument("dest", type=Path, metavar="DEST", help="the folder to write")
    parser.add_argument("--step", type=int, metavar="N", help="default: the newest checkpoint")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32"
    )
    parts = parser.add_mutually_exclusive_group()
    for only, help in (
        ("adapter", "write a LoRA run's adapters alone, for peft, instead of merging them"),
        ("base", "write the weights that those adapters belong to"),
    ):
        parts.add_argument(f"--{only}", dest="only", action="store_const", const=only, help=help)
    arguments = parser.parse_args(argv)

    from shardwright.compiler.export import export

    export(arguments.run, arguments.dest, arguments.step, arguments.dtype, only=arguments.only)
    print(f"Wrote {arguments.dest}")
    return 0
