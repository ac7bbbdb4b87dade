"""A plan in words."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.backends.runtime.errors import counted
from shardwright.compiler.config.keys import spell
from shardwright.compiler.config.sizes import format_size
from shardwright.compiler.planner.layout import AXES
from shardwright.compiler.planner.result import Plan, Row

_REFUSALS_SHOWN = 3
_CAUSES = {
    "compute": "compute on a device",
    "communication": "exposed communication",
    "bubble": "waiting in the pipeline's bubble",
}


def format_plan(plan: Plan) -> str:
    table = [{"#": str(n), **_cells(row, plan)} for n, row in enumerate(plan.rows, start=1)]
    widths = {name: max(len(name), *(len(row[name]) for row in table)) for name in table[0]}
    devices = counted(plan.ranks, "device")
    lines = [
        f"{plan.model} on {devices}, with a batch of {plan.global_batch}, within {plan.limit}.",
        "All figures are predicted, none measured.\n",
        *(
            "  ".join(cell.ljust(widths[name]) for name, cell in row.items()).rstrip()
            for row in [{name: name for name in widths}, *table]
        ),
        "",
        *(f"{label + ':':<10}{text}" for label, text in _findings(plan)),
        f"\nCompile the first with:\n  {plan.rows[0].command}",
    ]
    if others := plan.rows[1:]:
        lines.append("or another by adding its settings to yours:")
        lines += [f"  {n}: {shlex.join(row.overrides)}" for n, row in enumerate(others, start=2)]
    return "\n".join(lines)


def describe_choice(plan: Plan) -> Iterator[tuple[str, str]]:
    """The rows of `compile`'s summary."""
    chosen = [each for each in plan.rows[0].overrides if each != "parallel.auto=false"]
    yield "planner", f"chose {' '.join(chosen) or 'nothing but defaults'}"
    yield "  as", f"the fastest predicted within {plan.limit}; `shardwright plan` shows others"
    if plan.assumed:
        yield "  basis", _basis(plan)
    yield from (("  note", note) for note in plan.notes)


def _findings(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "why", _reason(plan)
    if plan.assumed:
        yield "basis", _basis(plan)
    if plan.kept:
        yield "kept", " ".join(f"{key}={spell(value)}" for key, value in plan.kept.items())
    yield (
        "searched",
        f"{counted(plan.simulated, 'layout')} simulated, {plan.too_large:,} ruled out by memory",
    )
    for reason, count in list(plan.refused.items())[:_REFUSALS_SHOWN]:
        yield "skipped", f"{counted(count, 'layout')}: {reason}"
    if rest := list(plan.refused.values())[_REFUSALS_SHOWN:]:
        yield "skipped", f"{sum(rest)} more, for other reasons"
    yield from (("note", note) for note in plan.notes)


def _basis(plan: Plan) -> str:
    speeds = " ".join(f"{key}={value:g}" for key, value in plan.assumed.items())
    return (
        f"the cluster lacks speeds, so the order rests on nominal ones ({speeds}) and is no "
        "prediction of time; `shardwright measure --out mine.yaml` gives cluster=./mine.yaml"
    )


def _reason(plan: Plan) -> str:
    first, *others = plan.rows
    if not others:
        return "it is the fastest found that fits and keeps what is set"
    second = others[0]
    gains = {name: second.shares[name] - share for name, share in first.shares.items()}
    cause, lead = max(gains, key=gains.__getitem__), second.relative_time - 1
    if lead < 0.0005:
        return "the first two are as good as equal"
    return (
        f"the second takes {lead:.1%} longer, mostly through more {_CAUSES[cause]} "
        f"({second.shares[cause]:.1%} of the first's step, against {first.shares[cause]:.1%})"
    )


def _cells(row: Row, plan: Plan) -> dict[str, str]:
    used = [a for a in ("cp", "ep") if any(r.settings[f"parallel.{a}"] > 1 for r in plan.rows)]
    cells = {axis: str(row.settings[f"parallel.{axis}"]) for axis in (*AXES, *used)}
    cells |= _layout_cells(row.settings) | {"peak": format_size(row.peak_bytes)}
    if plan.assumed:
        cells["nominal cost"] = f"{row.relative_time:.2f}x"
    if any(each.step_seconds for each in plan.rows):
        step, exposed = row.step_seconds, row.exposed_communication_seconds or 0.0
        cells["step"] = f"{step:.4g} s" if step else "unknown"
        cells["bubble"] = f"{row.bubble:.1%}"
        cells["exposed"] = f"{exposed / step:.1%}" if step else "unknown"
    return cells


def _layout_cells(settings: Mapping[str, Any]) -> dict[str, str]:
    chunks, group = settings["parallel.chunks"], settings["parallel.zero_group"]
    schedule = settings["parallel.schedule"] + f" x{chunks}" * (chunks > 1)
    offloaded = [
        f"{key.rpartition('.')[2]}:{tier}"
        for key, tier in settings.items()
        if key.startswith("memory.offload.") and tier != "none"
    ]
    return {
        "sequence": "yes" if settings["parallel.sequence"] else "no",
        "zero": f"{settings['parallel.zero']}" + f" in {group}" * bool(group),
        "schedule": schedule if settings["parallel.pp"] > 1 else "-",
        "micro": str(settings["train.micro_batch"]),
        "recompute": settings["memory.recompute"],
        "offload": ",".join(offloaded) or "none",
    }
