"""All that the page shows of a program, from what its compile has worked out already."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from shardwright.backends.launch.job import ranks_per_node
from shardwright.compiler.inspect.names import abbreviate
from shardwright.compiler.lowering import Lowered
from shardwright.compiler.report.blocks import describe_blocks
from shardwright.compiler.report.memory import describe_memory
from shardwright.compiler.report.timeline import describe_timeline
from shardwright.compiler.report.traffic import describe_traffic
from shardwright.compiler.step_text import describe_samples
from shardwright.ir.program import Program
from shardwright.passes.timing import Prediction

_PRODUCT = "{:,} \N{MULTIPLICATION SIGN} {:,}"


def describe_plan(
    name: str,
    model: str,
    lowered: Lowered,
    prediction: Prediction,
    manifest: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    program, strategy, memory = lowered.program, lowered.strategy, lowered.memory
    graph = program.graph
    node = ranks_per_node(graph.mesh, strategy.devices_per_node)
    capacity = "device's memory" if strategy.device == "cuda" else "machine's memory"
    limits = {capacity: manifest["device_memory"], "budget": strategy.budget}
    return {
        "name": name,
        **{key: manifest[key] for key in ("parameters", "world_size", "fits", "predicted")},
        "device": strategy.device,
        "micro_batches": program.micro_batches,
        "facts": _facts(model, program, manifest, settings),
        "mesh": {"axes": graph.mesh.axes, "ep": graph.mesh.ep, "ranks_per_node": node},
        "stages": [
            {"chunks": stage.chunks, "calls": abbreviate(described["calls"])}
            for stage, described in zip(program.stages, manifest["stages"], strict=True)
        ],
        "timeline": describe_timeline(graph, prediction),
        "memory": describe_memory(
            graph, memory, prediction, {name: size for name, size in limits.items() if size}
        ),
        "blocks": describe_blocks(graph),
        "traffic": describe_traffic(program, strategy, memory, node),
    }


def _facts(
    model: str, program: Program, manifest: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[str]:
    mesh, train, memory = program.graph.mesh, settings["train"], settings["memory"]
    samples = program.samples(train["micro_batch"])
    size = describe_samples(settings["model"]["task"], samples, train["seq_len"], _PRODUCT)
    offloaded = (key for key, tier in memory["offload"].items() if key != "path" and tier != "none")
    parallel, lora = manifest["parallel"], settings["model"]["lora"]
    trained = manifest["trained_parameters"] / manifest["parameters"]
    facts = [
        PurePath(model).name,
        lora and f"LoRA of rank {lora['rank']}",
        trained < 1 and f"{trained:.2%} trained",
        " \N{MULTIPLICATION SIGN} ".join(f"{axis}={size}" for axis, size in mesh.sizes if size > 1),
        mesh.data_ranks > 1 and f"ZeRO-{parallel['zero']}",
        mesh.size("tp") > 1 and parallel["sequence"] and "sequence parallel",
        mesh.size("pp") > 1 and f"{parallel['schedule']} schedule",
        memory["recompute"] != "none" and f"{memory['recompute']} recompute",
        *(f"{key} on {memory['offload'][key]}" for key in offloaded),
        settings["optimizer"]["name"] == "muon" and "Muon",
        train["precision"],
        f"{size} a step",
    ]
    return [fact for fact in facts if fact]
