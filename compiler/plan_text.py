"""The memory plan in words, and as the tables in OUT/memory/."""

import csv
import io
from collections.abc import Sequence

from shardwright.compiler.config.sizes import format_size
from shardwright.ir.graph import Graph
from shardwright.ir.program import Compute, FlatInstruction
from shardwright.ir.text import format_record
from shardwright.passes.memory import StagePlan, Usage
from shardwright.passes.memory.evaluation import HeldOut


def describe_moment(graph: Graph, instruction: FlatInstruction) -> str:
    if isinstance(instruction, Compute) and instruction.call is not None:
        name = graph.calls[instruction.call].name
        phase = "evaluate" if isinstance(instruction, HeldOut) else instruction.phase
        return f"{phase}({name}, micro_batch={instruction.micro_batch})"
    return format_record(instruction)


def describe_usage(usage: Usage) -> str:
    """What is on the device."""
    kinds = usage._replace(host=0, disk=0)._asdict()
    return ", ".join(f"{kind} {format_size(size)}" for kind, size in kinds.items() if size)


def timeline_path(stage: int) -> str:
    return f"memory/stage_{stage}.csv"


def timelines(graph: Graph, plans: Sequence[StagePlan]) -> dict[str, str]:
    """For each stage, a row of bytes for each instruction."""
    files = {}
    for index, plan in enumerate(plans):
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["instruction", *Usage._fields])
        writer.writerows([describe_moment(graph, at), *usage] for at, usage in plan.timeline)
        files[timeline_path(index)] = table.getvalue()
    return files
