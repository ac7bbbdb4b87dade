"""The `shardwright` and `compile` commands.

Exit status: 0 done, 2 the user's input is wrong, 1 anything else. Each command imports what it
needs when it runs, so that `--help` and a mistake in a config do not wait for torch.
"""

import argparse
import math
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from shardwright.ir.diagnostics import Location, UserError, nearest

Command = Callable[[str, list[str]], int]
"""Takes the name that it was called by and its arguments; returns the exit status."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, help=self.format_usage().strip())


def _compile(prog: str, argv: list[str]) -> int:
    """write the training program for a config"""
    parser = _Parser(
        prog=prog,
        usage="%(prog)s conf=FILE [key=value ...] [--multirun] [--force]",
        description="Compile a model and its config into a PyTorch training program.",
        epilog=f"Try: {prog} conf=demo parallel.zero=3 train.steps=50",
        allow_abbrev=False,
    )
    parser.add_argument(
        "settings",
        nargs="*",
        metavar="key=value",
        help="conf= names a YAML file or a shipped recipe; the rest are Hydra overrides",
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="compile every combination of key=a,b values"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace output that you edited, keeping a copy"
    )
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.settings:
        parser.error("there is nothing to compile")
    conf, overrides = _split_conf(arguments.settings)

    from shardwright.compiler.config import load_configs
    from shardwright.compiler.output import check_output

    runs = load_configs({} if conf is None else conf, overrides, multirun=arguments.multirun)
    for loaded in runs:
        with loaded.locating():
            check_output(Path(loaded.config.out), arguments.force)

    from shardwright.compiler.driver import compile_config
    from shardwright.compiler.summary import print_summary

    status = 0
    for number, loaded in enumerate(runs, start=1):
        if len(runs) > 1:
            print(f"[{number}/{len(runs)}] {loaded.config.out}", flush=True)
        try:
            with loaded.locating():
                print_summary(compile_config(loaded, force=arguments.force))
        except UserError as error:  # One impossible layout should not cost a sweep its others.
            print(error, file=sys.stderr)
            status = 2
    return status


def _split_conf(settings: list[str]) -> tuple[str | None, list[str]]:
    for setting in settings:
        if "=" not in setting and (setting.endswith((".yaml", ".yml")) or len(settings) == 1):
            at = Location("command line", text=setting)
            raise UserError("a config is named with `conf=`", at=at, help=f"write conf={setting}")
    confs = [setting for setting in settings if setting.startswith("conf=")]
    if len(confs) > 1:
        at = Location("command line", text=" ".join(confs))
        raise UserError("`conf` is given twice", at=at, help="combine files under `defaults:`")
    overrides = [setting for setting in settings if setting not in confs]
    return (confs[0].removeprefix("conf=") if confs else None), overrides


def _run(prog: str, argv: list[str]) -> int:
    """train a compiled program on this machine"""
    parser = _Parser(
        prog=prog,
        usage="%(prog)s OUT [train.py's flags] [key=value ...]",
        description="Start every rank of a compiled program on this machine.",
        epilog=f"What follows OUT goes to its train.py: see `{prog} OUT --help`.",
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder that compile wrote")
    out = parser.parse_args(argv[:1]).out

    from shardwright.compiler.launch import run

    return run(out, argv[1:])


def _check(prog: str, argv: list[str]) -> int:
    """train a few steps beside the plain model, and say where they first differ"""
    parser = _Parser(
        prog=prog,
        description="Train a compiled program for a few steps beside the plain PyTorch model.",
        epilog="Exit status: 0 they agree; 1 they part, or the program fails; 2 wrong input.",
        allow_abbrev=False,
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder that compile wrote")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: 3")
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


def _export(prog: str, argv: list[str]) -> int:
    """turn a checkpoint into safetensors"""
    parser = _Parser(prog=prog, description="Write a run's weights as safetensors.")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, such as OUT/run")
    parser.add_argument("dest", type=Path, metavar="DEST", help="the folder to write")
    parser.add_argument("--step", type=int, metavar="N", help="default: the newest checkpoint")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: fp32"
    )
    arguments = parser.parse_args(argv)

    from shardwright.compiler.export import export

    export(arguments.run, arguments.dest, step=arguments.step, dtype=arguments.dtype)
    print(f"Wrote {arguments.dest}")
    return 0


COMMANDS: dict[str, Command] = {
    "compile": _compile,
    "run": _run,
    "export": _export,
    "check": _check,
}


def _dispatch(prog: str, argv: list[str]) -> int:
    summaries = [f"  {name:<9}{command.__doc__}" for name, command in COMMANDS.items()]
    parser = _Parser(
        prog=prog,
        usage=f"%(prog)s {{{','.join(COMMANDS)}}} ...",
        description="\n".join(["A compiler for distributed training.\n\ncommands:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("shardwright"))
    parser.add_argument("command", help=argparse.SUPPRESS)
    name = parser.parse_args(argv[:1]).command
    if name not in COMMANDS:
        match = nearest(name, COMMANDS)
        help = f"did you mean `{match}`?" if match else f"choose from {', '.join(COMMANDS)}"
        raise UserError(f"there is no command `{name}`", help=help)
    return COMMANDS[name](f"{prog} {name}", argv[1:])


def _status(command: Command, prog: str, argv: Sequence[str] | None) -> int:
    try:
        return command(prog, list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    return _status(_dispatch, "shardwright", argv)


def compile_main(argv: Sequence[str] | None = None) -> int:
    return _status(_compile, "compile", argv)


if __name__ == "__main__":
    sys.exit(main())
