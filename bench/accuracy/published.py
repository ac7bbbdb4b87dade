"""Published training runs, read from a YAML file and turned into configs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardwright.ir.diagnostics import UserError

CLUSTERS = {"a100-80gb-selene": "selene", "a100-80gb-jean-zay": "jean-zay"}
"""The file's names for the hardware whose runs state all their settings."""
_MEGATRON_VOCAB = 51_200


@dataclass(frozen=True)
class PublishedRun:
    name: str
    cluster: str
    config: dict[str, Any]
    seconds: float | None
    out_of_memory: bool
    sweep: str | None


def read_runs(path: Path) -> list[PublishedRun]:
    """Those on a cluster of ours that have a time or ran out of memory, without misprints."""
    try:
        runs = [
            _run(row)
            for row in yaml.safe_load(path.read_bytes())["runs"]
            if row["hardware"] in CLUSTERS and not (row.get("notes") or "").startswith("SUSPECT")
        ]
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"{path} is not a file of runs", note=reason, help="docs/cost.md has the format"
        ) from None
    return [run for run in runs if run.seconds or run.out_of_memory]


def _run(row: Mapping[str, Any]) -> PublishedRun:
    model = row["model"]
    sizes = {key: model[key] for key in ("layers", "hidden", "heads")}
    sizes["vocab"] = model["vocab"] or _MEGATRON_VOCAB
    positions = {"context": model["seq_len"]} if model["arch"] == "gpt" else {}
    config = {
        "model": {"spec": model["arch"], "args": sizes | positions},
        "parallel": {
            **{key: row[key] for key in ("dp", "tp", "pp", "chunks")},
            "schedule": "interleaved" if row["chunks"] > 1 else "1f1b",
            "zero": row["zero"] or 0,
            "sequence": bool(row["sequence_parallel"]),
        },
        "memory": {"recompute": row["recompute"]},
        "train": {
            **{key: row[key] for key in ("global_batch", "precision")},
            "micro_batch": row["micro_batch"] or 1,
            "seq_len": model["seq_len"],
        },
        "backend": {"attention": "fused" if row["flash_attention"] else "math"},
    }
    seconds = row["step_seconds"]
    if seconds is None and row["tflops_per_gpu"] and row["recompute"] == "full":
        flops = row["global_batch"] * _sample_flops(sizes, model["seq_len"])
        seconds = flops / (row["gpus"] * row["tflops_per_gpu"] * 1e12)
    cluster = CLUSTERS[row["hardware"]]
    return PublishedRun(row["id"], cluster, config, seconds, row["oom"], row["sweep"])


def _sample_flops(sizes: Mapping[str, int], length: int) -> int:
    """As the sources count them, with the repeated forward: arXiv 2104.04473, equation 3."""
    hidden = sizes["hidden"]
    return length * hidden * (sizes["layers"] * (96 * hidden + 16 * length) + 6 * sizes["vocab"])
