"""How train.py was started: its flags, the ranks that torchrun made, and the device they get."""

import argparse
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from .errors import Problem, UsageError, counted
from .layout import Layout

_LOST_PEER = re.compile(r"gloo/transport.*(by peer|Broken pipe)")


@dataclass(frozen=True, kw_only=True)
class Options:
    program: Path
    run_dir: Path
    stop_after: int | None
    stop_after_minutes: float | None
    device: str | None
    allow_data_change: bool
    overrides: list[str]
    roll_back_to: int | None = None
    skip_batches: int | None = None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, at="the command line", help="`train.py --help` lists the flags")


def parse_options(argv: Sequence[str] | None, program: Path) -> Options:
    parser = _Parser(prog="train.py", description="Train the model, or carry on training it.")
    parser.add_argument(
        "--run-dir",
        type=Path,
        default=program / "run",
        metavar="RUN",
        help="where metrics and checkpoints go (default: run/ beside this file)",
    )
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save and stop at this step")
    parser.add_argument(
        "--stop-after-minutes", type=float, metavar="M", help="save and stop after this long"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if each rank can have a GPU"
    )
    parser.add_argument(
        "--allow-data-change",
        action="store_true",
        help="resume although the data, the sample length or the global batch has changed",
    )
    parser.add_argument(
        "--roll-back-to",
        type=int,
        metavar="STEP",
        help="go back to this step, and skip the batches that the run has taken since",
    )
    parser.add_argument(
        "--skip-batches", type=int, metavar="N", help="with --roll-back-to: skip this many instead"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="change a setting, such as optimizer.lr=1e-4 or train.steps=500",
    )
    options = Options(program=program, **vars(parser.parse_intermixed_args(argv)))
    for flag in ("stop-after", "stop-after-minutes", "roll-back-to", "skip-batches"):
        limit = getattr(options, flag.replace("-", "_"))
        if limit is not None and (limit < 0 or math.isnan(limit)):
            parser.error(f"--{flag} must be 0 or more, not {limit}")
    if options.skip_batches is not None and options.roll_back_to is None:
        parser.error("--skip-batches needs --roll-back-to, to name the step that they follow")
    return options


def check_ranks(layout: Layout, program: Path) -> None:
    """Refuse a job of another size than the compiled one, before it waits for missing ranks."""
    compiled = math.prod(size for _, size in layout["mesh"])
    started = int(os.environ.get("WORLD_SIZE", "1"))
    if started != compiled:
        script = str(program / "train.py")
        raise UsageError(
            f"this program was compiled for {counted(compiled, 'rank')}, but was started with "
            f"{started}",
            at=script,
            note="its mesh is " + " x ".join(f"{name}={size}" for name, size in layout["mesh"]),
            help=f"run `torchrun --nproc-per-node {compiled} {shlex.quote(script)}`, or compile "
            f"again with parallel.dp, tp and pp that multiply to {started}",
        )
    group, here = dict(layout["mesh"]).get("tp", 1), int(os.getenv("LOCAL_WORLD_SIZE", started))
    if here % group:
        raise UsageError(
            f"a tensor group of {group} ranks would span nodes, as this one has {here}",
            at=f"--nproc-per-node {here}",
            note="its ranks exchange activations in every layer, so they must share a node",
            help=f"start a multiple of {group} ranks on each node, or compile again with a "
            f"parallel.tp that divides {here}",
        )


def choose_device(requested: str | None) -> torch.device:
    """A GPU for each rank on this machine if there are enough, and otherwise the CPU."""
    if requested == "cpu":
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus >= local_ranks:
        return torch.device("cuda", local_rank)
    shortage = (
        f"this machine has {counted(gpus, 'GPU', zero='no')} for {counted(local_ranks, 'rank')}"
    )
    if requested == "cuda":
        raise UsageError(
            f"each rank needs a GPU of its own, but {shortage}",
            at="--device cuda",
            note=None if torch.backends.cuda.is_built() else "this build of torch has no CUDA",
            help="use more machines, compile for fewer ranks, or pass --device cpu",
        )
    if local_rank == 0:
        print(f"Training on the CPU, since {shortage}.", flush=True)
    return torch.device("cpu")


@contextmanager
def exit_on_problem() -> Iterator[None]:
    """Turn a `Problem` into one message on each machine and its exit status."""
    try:
        yield
    except Problem as error:
        if _is_first_to_report(error):
            print(error, file=sys.stderr, flush=True)
        raise SystemExit(error.status) from None
    except KeyboardInterrupt:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("Interrupted; nothing more was saved.", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
    except RuntimeError as error:
        # A traceback from each survivor would bury the cause, which is on the rank that has gone.
        if not _LOST_PEER.search(str(error)):
            raise
        rank = os.environ.get("RANK", "0")
        print(f"error: rank {rank} stops, since another rank has gone", file=sys.stderr, flush=True)
        raise SystemExit(1) from error


def _is_first_to_report(problem: Problem) -> bool:
    """torchrun kills the other ranks once one exits, so rank 0 may not live to print the error.

    The first to fail prints it instead, having claimed a file in torchrun's folder for this start.
    """
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            (Path(error_file).parent.parent / "usage-error").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
    return not problem.is_shared or os.environ.get("LOCAL_RANK", "0") == "0"
