"""The `shardwright` and `compile` commands.

Exit status: 0 done, 2 the user's input is wrong, 1 anything else.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from shardwright.compiler.commands import (
    Parser,
    check,
    compile,
    cost,
    data,
    export,
    import_,
    inspect,
    measure,
    plan,
    report,
    run,
)
from shardwright.ir.diagnostics import UserError, nearest

Command = Callable[[str, list[str]], int]
"""Takes the name that it was called by and its arguments; returns the exit status."""


COMMANDS: dict[str, Command] = {
    "compile": compile.main,
    "plan": plan.main,
    "run": run.main,
    "data": data.main,
    "export": export.main,
    "inspect": inspect.main,
    "report": report.main,
    "check": check.main,
    "import": import_.main,
    "cost": cost.main,
    "measure": measure.main,
}


def _dispatch(prog: str, argv: list[str]) -> int:
    summaries = [f"  {name:<9}{command.__doc__}" for name, command in COMMANDS.items()]
    parser = Parser(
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
    except BrokenPipeError:  # The reader has left, as `head` does. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    return _status(_dispatch, "shardwright", argv)


def compile_main(argv: Sequence[str] | None = None) -> int:
    return _status(compile.main, "compile", argv)


if __name__ == "__main__":
    sys.exit(main())
