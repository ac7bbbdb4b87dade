"""Turns other tools' settings into a config, with an account of every key."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright.compiler.importers.deepspeed import translate_config
from shardwright.compiler.importers.megatron import translate_script
from shardwright.compiler.importers.text import read_source
from shardwright.compiler.importers.translation import Translation
from shardwright.ir.diagnostics import UserError

_STARTS_AS_JSON = re.compile(r"""(?:\s|(?:#|//)[^\n]*)*+(?:[{"]|\[(?![\[ ])|/\*|[\w.]+[ \t]*:)""")


def translate(
    path: Path, variables: Mapping[str, str] | None = None, arguments: Sequence[str] = ()
) -> Translation:
    """`variables` and `arguments` are those that a launch script would be started with."""
    text = read_source(path)
    is_script = path.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith(
        "#!"
    )
    if is_script or not (path.suffix.lower() in (".json", ".hjson") or _STARTS_AS_JSON.match(text)):
        return translate_script(text, path, variables or {}, arguments)
    if variables or arguments:
        message = "a DeepSpeed config has no variables or arguments"
        raise UserError(message, help="give what it leaves open to `compile`, as key=value")
    return translate_config(text, path)
