"""`shardwright data`."""

import argparse
import os
import signal
from pathlib import Path

from shardwright.compiler.commands import Parser
from shardwright.ir.diagnostics import Location, UserError


def main(prog: str, argv: list[str]) -> int:
    """tokenise text, JSON Lines or Parquet"""
    parser = Parser(prog=prog, description="Tokenise into Megatron-LM's PREFIX.bin and PREFIX.idx.")
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="a file, which may be gzipped, or a pattern")
    add("--tokenizer", required=True, metavar="T", help="a hub name or a folder")
    add("--out", required=True, metavar="PREFIX", help="the files' path, without a suffix")
    add("--field", metavar="NAME", help="default: messages, prompt and completion, or text")
    add("--target-field", metavar="NAME", help="write pairs for seq2seq; --field is the source")
    add("--chat-template", action="store_true", help="make prompts and completions chat turns")
    add("--workers", type=int, metavar="N", help="default: one for each core")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.workers is not None and arguments.workers < 1:
        parser.error(f"--workers must be 1 or more, not {arguments.workers}")
    if arguments.target_field and arguments.chat_template:
        parser.error("--target-field writes pairs, to which --chat-template does not apply")
    if os.path.basename(arguments.out) in ("", ".", ".."):
        parser.error(f"--out needs a name, such as {os.path.join(arguments.out, 'train')}")

    from shardwright.compiler.data import as_user_errors

    prefix = Path(arguments.out.removesuffix(".bin")).expanduser()
    # A scheduler's SIGTERM then removes the unfinished files, as Ctrl-C does.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with as_user_errors("SOURCE"):
            _write(arguments, prefix)
    except OSError as error:
        raise UserError(
            f"cannot write the tokens: {error.strerror or error}",
            at=Location(str(prefix)),
            help="choose another --out",
        ) from None
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0


def _write(arguments: argparse.Namespace, prefix: Path) -> None:
    from shardwright.backends.runtime.data.formats import find_files, is_token_file
    from shardwright.backends.runtime.errors import counted
    from shardwright.compiler import tokenise

    sources = [path for name in arguments.sources for path in find_files(os.path.expanduser(name))]
    for path in filter(is_token_file, sources):
        message = f"`{path.name}` holds tokens already"
        raise UserError(message, at=Location(str(path)), help="give it as data.path")
    for flag in ("--field", "--target-field", "--chat-template"):
        if getattr(arguments, flag[2:].replace("-", "_")) and not any(
            map(tokenise.holds_records, sources)
        ):
            help = "leave it out, or give JSON Lines or Parquet"
            raise UserError(f"{flag} has no effect on plain text", key=flag, help=help)

    name = os.path.expanduser(arguments.tokenizer)
    tokenizer = tokenise.load_tokenizer(name, arguments.tokenizer, "--tokenizer")
    field, target = arguments.field, arguments.target_field
    pairs = tokenise.pair_fields(field, target) if target else ()
    recipe = tokenise.Recipe(tokenizer, field, arguments.chat_template, pairs)
    size, workers = tokenizer.size, arguments.workers
    with tokenise.PairWriter(prefix, size) as writer, tokenise.progress_bar(sources) as bar:
        tokenise.tokenise(sources, recipe, writer, vocab=size, progress=bar.update, workers=workers)

    print(f"Wrote {', '.join(map(str, reversed(writer.files)))}")
    documents = counted(writer.documents, "document")
    print(f"  {counted(writer.tokens, 'token')} in {documents}; the longest has {writer.longest:,}")
    if writer.counted < writer.tokens:
        print(f"  {writer.counted:,} of them count in the loss")
    if writer.blank:
        print(f"  {counted(writer.blank, 'record')} with no text left out")
    print(f"Train on it with data.path={prefix}")
