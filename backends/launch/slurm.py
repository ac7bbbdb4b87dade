"""The batch script: its `#SBATCH` lines, in front of a body that is the same for all programs."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from shardwright.backends.launch.job import Job, one_line
from shardwright.ir.diagnostics import UserError

NOTICE_SECONDS = 120
CPUS_PER_GPU = 4
"""For a job that leaves the rest of its nodes to others. Slurm would give all its ranks one CPU."""

_TIME = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")
_NOT_OPTIONS = {
    **dict.fromkeys(
        ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"),
        "it follows from `parallel` and `cluster.devices_per_node`",
    ),
    **{name: f"set `launch.slurm.{name}`" for name in ("account", "partition", "time", "requeue")},
    "signal": "set `launch.slurm.notice_seconds`",
    "job-name": "set `launch.name`",
}
_REPLACED_BY = {
    "gres": ("gpus", "gpus-per-node", "gpus-per-task"),
    "cpus-per-task": ("cpus-per-gpu", "exclusive"),
    "exclusive": ("cpus-per-task", "cpus-per-gpu", "oversubscribe"),
    "mem": ("cpus-per-task", "cpus-per-gpu", "oversubscribe", "mem-per-cpu", "mem-per-gpu"),
}
"""Our requests, and the options by which users ask for the same thing in their own way."""


@dataclass(frozen=True, kw_only=True)
class Slurm:
    """The keys of `launch.slurm`."""

    account: str | None
    partition: str | None
    time: str | None
    setup: str | Sequence[str]
    options: Mapping[str, Any]
    restarts: int
    notice_seconds: int | None
    requeue: bool


def emit_batch_script(job: Job, slurm: Slurm) -> str:
    setup = [slurm.setup] if isinstance(slurm.setup, str) else slurm.setup
    fields = {
        "size": str(job),
        "directives": "\n".join(
            _directive(name, value)
            for name, value in _options(job, slurm).items()
            if value is not None and value is not False
        ),
        "nodes": str(job.nodes),
        "ranks_per_node": str(job.ranks_per_node),
        "restarts": str(slurm.restarts),
        "requeue": str(slurm.requeue).lower(),
        "flags": "--device cuda " if job.on_gpus else "",
        "setup": "".join(f"{line}\n" for text in setup for line in text.splitlines()),
    }
    template = resources.files(__package__).joinpath("train.sbatch.template").read_text("utf-8")
    return re.sub(r"@(\w+)@", lambda field: fields[field[1]], template)


def _options(job: Job, slurm: Slurm) -> dict[str, Any]:
    own = dict(_own_option(name, value) for name, value in slurm.options.items())
    return {
        "job-name": job.name,
        "account": _text(slurm.account, "launch.slurm.account"),
        "partition": _text(slurm.partition, "launch.slurm.partition"),
        "time": slurm.time,
        "nodes": job.nodes,
        "ntasks-per-node": 1,
        **{
            name: value
            for name, value in _resources(job).items()
            if not own.keys() & _REPLACED_BY[name]
        },
        "signal": f"B:USR1@{_notice_seconds(slurm)}",
        "requeue": slurm.requeue,
        "open-mode": "append",
        **own,
    }


def _resources(job: Job) -> dict[str, Any]:
    gpus = {"gres": f"gpu:{job.ranks_per_node}"} if job.on_gpus else {}
    if job.on_gpus and job.nodes == 1 and job.ranks_per_node < job.devices_per_node:
        return {**gpus, "cpus-per-task": CPUS_PER_GPU * job.ranks_per_node}
    return {**gpus, "exclusive": True, "mem": 0}  # 0 is all of a node's memory


def _own_option(written: Any, value: Any) -> tuple[str, Any]:
    key, name = f"launch.slurm.options.{written}", str(written).lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        help = "use sbatch's long name for it, such as `mail-user`"
        raise UserError(f"`{written}` is not the name of an option", key=key, help=help)
    if name in _NOT_OPTIONS:
        message = f"`{name}` cannot be set in `launch.slurm.options`"
        raise UserError(message, key=key, help=_NOT_OPTIONS[name])
    if isinstance(value, dict | list):
        help = "write it as sbatch takes it, such as END,FAIL"
        raise UserError(f"`{key}` must be text, a number, true or false", key=key, help=help)
    return name, one_line(value, key) if isinstance(value, str) else value


def _text(value: str | None, key: str) -> str | None:
    return None if value is None else one_line(value, key)


def _directive(name: str, value: Any) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    # sbatch reads quotes as the shell does, but a backslash escapes inside them too.
    return f"#SBATCH --{name}=" + shlex.quote(str(value)).replace("\\", "\\\\")


def _notice_seconds(slurm: Slurm) -> int:
    limit = _seconds(slurm.time) if slurm.time is not None else 0
    if slurm.notice_seconds is None:
        return min(NOTICE_SECONDS, limit // 2) if limit else NOTICE_SECONDS
    if 0 < limit <= slurm.notice_seconds:
        raise UserError(
            f"a notice of {slurm.notice_seconds} seconds takes up the whole time of {slurm.time}",
            key="launch.slurm.notice_seconds",
            help="lower it, or raise `launch.slurm.time`",
        )
    return slurm.notice_seconds


def _seconds(time: str) -> int:
    """A time limit in any of Slurm's forms. 0 is none."""
    if time.lower() in ("infinite", "unlimited"):
        return 0
    if not (match := _TIME.fullmatch(time)):
        raise UserError(
            f"`launch.slurm.time` must be a time as Slurm writes it, not {time!r}",
            key="launch.slurm.time",
            help="write minutes, as in 90, or else 12:00:00, or 2-00:00:00 with days",
        )
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
