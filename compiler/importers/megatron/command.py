"""Finds the training command in a launch script, with its flags and its number of ranks."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.compiler.config.nodes import shown
from shardwright.compiler.importers.shell import Invocation, read_script
from shardwright.compiler.importers.shell.unknown import describe, is_only_unknown, is_unknown
from shardwright.compiler.importers.text import place_of
from shardwright.compiler.importers.translation import Open, Translation, Verdict
from shardwright.ir.diagnostics import Location, UserError

_TELLING = ("--num-layers", "--hidden-size", "--micro-batch-size", "--seq-length", "--train-iters")
_LAUNCHER_OPTION = re.compile(r"--(nnodes|nproc|node|master|rdzv|standalone|num.gpus|hostfile)")
_LISTS = ("--data-path", "--train-data-path", "--valid-data-path")
_NODES = ("nnodes", "num-nodes", "nodes", "N")
_PER_NODE = ("nproc-per-node", "num-gpus", "ntasks-per-node", "gpus-per-node")


class Command(NamedTuple):
    source: Translation
    program: str
    nodes: int | None
    ranks_per_node: int | None


def find_command(
    text: str, path: Path, given: Mapping[str, str], arguments: Sequence[str]
) -> Command:
    batch = _options(re.findall(r"\S+", " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", text))))
    nodes = _first(batch, _NODES)
    slurm = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes)) if nodes else {}
    reading = read_script(text, path, {**slurm, **given}, arguments)
    found = [each for each in reading.invocations if _start_of_flags(each.words)]
    if not found:
        raise UserError(
            "the script has no command that starts Megatron-LM",
            at=Location(shown(path)),
            note="".join(
                f"`{name}` is sourced, but is not here\n" for name in reading.unread
            ).strip(),
            help="name the script that passes flags such as --num-layers, or a DeepSpeed config",
        )
    first, start = found[0], _start_of_flags(found[0].words)
    values, loose = _flags(first.words[start:])
    source = Translation("Megatron-LM script", values, partial(_locate, text, path, first))

    for word in loose:
        if is_unknown(word):
            source.record(Verdict.OPEN, describe(word), "any flags in it are missing here")
        else:
            source.refuse(word, "it belongs to no flag")
    for other in found[1:]:
        if other.words != first.words:
            reason = f"only the one on line {first.at.line} is imported"
            source.refuse(f"another training command, on line {other.at.line}", reason)
    for name in reading.unread:
        source.record(
            Verdict.OPEN, f"source {name}", "the file is not here; give its variables with --var"
        )
    if reading.assumed_unset:
        names = " ".join(f"${name}" for name in reading.assumed_unset)
        source.record(Verdict.DEFAULT, "taken to be unset", f"{names}; see --var and --")

    launcher = _options(first.words[: start - 1])
    is_torchrun = any(re.search(r"torchrun$|^torch\.distributed", w) for w in first.words[:start])
    is_batch_job = "srun" in first.words[:start] or bool(batch)
    if is_torchrun:
        options = {"nnodes": "1", "nproc-per-node": "1"} | launcher
    else:
        options = (batch if is_batch_job or "hostfile" in launcher else {"nodes": "1"}) | launcher
    if launcher:
        detail = f"of {', '.join(launcher)}, only the number of ranks is read"
        source.record(Verdict.NOT_NEEDED, "the launcher's options", detail)
    return Command(
        source, first.words[start - 1], _first(options, _NODES), _first(options, _PER_NODE)
    )


def _start_of_flags(words: Sequence[str]) -> int:
    """The index after the training program's name, or 0 if this is another command."""
    names = [word.partition("=")[0] for word in words]
    telling = next((index for index, name in enumerate(names) if name in _TELLING), 0)
    for index in reversed(range(telling or len(words))):
        if re.search(r"\.py$" if telling else r"pretrain_\w+\.py$", words[index]):
            is_run = telling or any(word.startswith("--") for word in words[index:])
            return index + 1 if is_run else 0
    # The program is a module, or its name is unknown: the flags start after the launcher's.
    flags = [index for index in range(1, telling + 1) if words[index].startswith("--")]
    last = max((index for index in flags if _LAUNCHER_OPTION.match(words[index])), default=0)
    return next((index for index in flags if index > last), 0)


def _flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Each flag's value, of which the last wins as in argparse, and the words that are no value."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("--") and not is_unknown(name):
            groups.append((name, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    flags: dict[str, Any] = {}
    loose = groups[0][1]
    for name, values in groups[1:]:
        if name not in _LISTS:
            loose += [word for word in values[1:] if is_unknown(word)]
            values = values[:1] + [word for word in values[1:] if not is_unknown(word)]
        if any(map(is_unknown, values)):
            flags[name] = Open(f"`{describe(' '.join(values))}` is not known")
            # After a flag that takes no value, it would otherwise go unmentioned.
            loose += [w for w in values if is_only_unknown(w) and "--" in describe(w)]
        else:
            flags[name] = (
                values if name in _LISTS or len(values) > 1 else values[0] if values else True
            )
    return flags, loose


def _options(words: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            options[name.replace("_", "-")] = value if equals else following
    return options


def _first(options: Mapping[str, str], names: Sequence[str]) -> int | None:
    value = next((options[name] for name in names if name in options), "")
    return int(value) if re.fullmatch(r"[1-9][0-9]{0,8}", value) else None


def _locate(text: str, path: Path, command: Invocation, name: str) -> Location:
    places = list(re.finditer(rf"(?m)^[^#\n]*?({re.escape(name)})(?![\w-])", text))
    return place_of(text, path, places[-1].start(1)) if places else command.at
