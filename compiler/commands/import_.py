"""`shardwright import`."""

import itertools
import os
import shlex
from pathlib import Path

from shardwright.compiler.commands import Parser
from shardwright.ir.diagnostics import UserError


def main(prog: str, argv: list[str]) -> int:
    """turn a DeepSpeed config or a Megatron-LM script into a config"""
    parser = Parser(
        prog=prog,
        usage="%(prog)s SOURCE [--out FILE] [--force] [--var NAME=VALUE] [-- ARGUMENT ...]",
        description="Translate a DeepSpeed config or a Megatron-LM script, which is not run.",
        epilog="What follows `--` are the script's arguments.",
    )
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument(
        "--out", type=Path, default=Path("model.yaml"), metavar="FILE", help="default: model.yaml"
    )
    parser.add_argument("--force", action="store_true", help="replace FILE, and keep a copy")
    parser.add_argument(
        "--var",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable in the script's environment",
    )
    end = argv.index("--") if "--" in argv else len(argv)
    arguments = parser.parse_args(argv[:end])
    if bad := [
        pair for pair in arguments.var if not ("=" in pair and pair.split("=")[0].isidentifier())
    ]:
        parser.error(f"--var takes NAME=VALUE, not `{bad[0]}`")

    from shardwright.compiler.importers import report, translate
    from shardwright.compiler.importers.translation import REQUIRED, Verdict

    source, out = arguments.source.expanduser().absolute(), arguments.out.expanduser()
    variables = dict(pair.split("=", 1) for pair in arguments.var)
    translation = translate(source, variables, argv[end + 1 :])
    backup = _write(out, report.to_yaml(translation, source.name), source, force=arguments.force)

    print("\n".join(report.account(translation)))
    unsupported = len(translation.rows[Verdict.UNSUPPORTED])
    print(f"\nWrote {out}" + (f", and moved the earlier file to {backup}" if backup else ""))
    if unsupported:
        print(f"Unsupported: {unsupported}. Read that list before you compare runs.")
    settings = translation.settings
    needed = [] if "model.spec" in settings else ["model.hf"]
    needed += [key for key, value in settings.items() if value is REQUIRED]
    print(f"Next: compile {shlex.quote(f'conf={out}')}", *(f"{key}=..." for key in needed))
    return 0


def _write(out: Path, text: str, source: Path, *, force: bool) -> Path | None:
    """Returns where the file that was in the way went."""
    content, backup = text.encode(), None
    try:
        if out.is_dir() or (out.exists() and out.samefile(source)):
            what = "a folder" if out.is_dir() else "the source"
            raise UserError(f"{out} is {what}", help="name a new file with --out")
        if out.is_file() and out.read_bytes() == content:
            return None
        if os.path.lexists(out):
            if not (force and (out.is_file() or out.is_symlink())):
                help = "name another file with --out, or pass --force to replace it and keep a copy"
                raise UserError(f"{out} exists already", help=help)
            names = (out.with_name(f"{out.name}.backup-{n}") for n in itertools.count(1))
            backup = out.rename(next(name for name in names if not os.path.lexists(name)))
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(exist_ok=False)
        try:
            out.write_bytes(content)
        except OSError:
            out.unlink()  # Half a config might still compile.
            raise
    except OSError as error:
        note = f"the earlier file is now {backup}" if backup else None
        raise UserError(f"cannot write {out}: {error.strerror}", note=note) from None
    return backup
