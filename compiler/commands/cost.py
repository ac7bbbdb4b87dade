"""`shardwright cost`."""

import argparse
import json
import math
from pathlib import Path

from shardwright.compiler.commands import Parser
from shardwright.compiler.outlay import Outlay, describe_step
from shardwright.ir.diagnostics import UserError


def main(prog: str, argv: list[str]) -> int:
    """predict the days, device-hours and cost of a number of tokens"""
    parser = Parser(prog=prog, description="Predict what training a compiled program takes.")
    parser.add_argument("out", type=Path, metavar="OUT", help="a program's folder")
    parser.add_argument("--tokens", type=_positive, metavar="N", help="default: train.steps' worth")
    parser.add_argument(
        "--price", type=_positive, metavar="P", help="of a device-hour; default: cluster.price"
    )
    arguments = parser.parse_args(argv)

    path = arguments.out / "manifest.json"
    try:
        manifest = json.loads(path.read_bytes())
        predicted, devices = manifest["predicted"], manifest["world_size"]
        rate, run, price = (predicted[key] for key in ("tokens_per_second", "run", "price"))
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"there is no prediction in {path}",
            help="name a folder that `compile` wrote, and compile it again if it is older",
        ) from None
    if rate is None:
        raise UserError(
            f"{arguments.out} was compiled for a cluster of unknown speed",
            note=describe_step(predicted),
            help="compile it with those keys, or with a cluster that has them: cluster=selene",
        )
    if not (arguments.tokens or run):
        raise UserError("a run of `train.epochs` has no token count yet", help="give --tokens")
    tokens = math.ceil(arguments.tokens or run["tokens"])
    print(f"Predicted: {describe_step(predicted)}")
    print(f"Predicted: {Outlay.of(tokens, rate, devices, arguments.price or price)}")
    return 0


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, such as 2.5 or 3e11, not {text}")
