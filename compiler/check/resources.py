"""Whether this machine has the devices and the memory for a check, from the program's plan."""

import math
from contextlib import suppress
from pathlib import Path

import torch

from shardwright.backends.runtime.modes import moment_kinds
from shardwright.compiler.check.plan import Plan, plain_bytes
from shardwright.compiler.machine import host_memory
from shardwright.ir.diagnostics import Location, UserError
from shardwright.ir.graph import Graph

PROCESS_BYTES = 200e6
"""What Python and torch take in each process."""
_FIX = (
    "check a smaller config in the same layout, with fewer or narrower layers or a shorter "
    "train.seq_len: it compiles to the same code"
)


def choose_device(plan: Plan, requested: str | None) -> str:
    gpus = 0 if requested == "cpu" else torch.cuda.device_count()
    if requested == "cuda" and gpus < plan.ranks:
        raise UserError(
            f"the program needs a GPU for each rank, {plan.ranks} in all; this machine has {gpus}",
            at=Location("command line", text="--device cuda"),
            help="pass --device cpu, or compile for fewer ranks",
        )
    return "cuda" if gpus >= plan.ranks else "cpu"


def require_memory(plan: Plan, device: str) -> None:
    on_host = "resident_bytes" if device == "cpu" else "host_bytes"
    mean = sum(stage[on_host] for stage in plan.memory) / len(plan.memory)
    records = len(plan.watched) * plan.boundary_bytes / len(plan.memory)
    ranks = plan.ranks * (PROCESS_BYTES + mean + records)
    if device == "cuda":
        peak = max(stage["peak_bytes"] for stage in plan.memory)
        size = min(torch.cuda.get_device_properties(i).total_memory for i in range(plan.ranks))
        if peak > size:
            message = f"a rank needs about {_gb(peak)}, but a GPU here has {_gb(size)}"
            raise UserError(message, at=Location(str(plan.out)), help=_FIX)
    plain, free = _plain_bytes(plan), available_memory()
    if ranks + plain > free:
        raise UserError(
            f"the check needs about {_gb(ranks + plain)} of memory, "
            f"but this machine has {_gb(free)} free",
            at=Location(str(plan.out)),
            note=f"the program takes {_gb(ranks)}, and the plain model {_gb(plain)}",
            help=_FIX,
        )


def available_memory() -> int:
    limits = [host_memory()]
    with suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                limits.append(int(line.split()[1]) * 1024)
    return min(limits)


def _plain_bytes(plan: Plan) -> float:
    """At its largest, while the fp64 run stands beside the fp32 one."""
    moments = len(moment_kinds(plan.settings["optimizer"]))
    state = sum(
        4 * math.prod(entry["shape"]) * (6 + moments if entry["role"] == "trainable" else 3)
        for entry in plan.layout["parameters"].values()
    )
    records = len(plan.watched) * plan.graph.mesh.data_ranks * plan.boundary_bytes
    return PROCESS_BYTES + state + 3 * records + _activation_bytes(plan.folded)


def _activation_bytes(graph: Graph) -> int:
    """Autograd keeps about half of all results, which in fp64 is the size of all in fp32."""
    sizes = {
        name: sum(plain_bytes(v) for op in block.ops() if op.kind != "weight" for v in op.results)
        for name, block in graph.blocks.items()
    }
    return sum(sizes[call.block] for call in graph.calls)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
