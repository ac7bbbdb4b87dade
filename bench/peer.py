"""The training loop of a peer. `torchrun` starts it, and it logs as a compiled program does."""

import argparse
import json
import os
import pkgutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bench.table import PEERS, WORKLOADS, Workload


class Trainer(Protocol):
    def __init__(self, model_folder: Path, workload: Workload) -> None: ...

    def step(self, micro_batches: Sequence[Tensor]) -> float:
        """Update the model once and return the mean loss.

        The micro-batches are those of all ranks, and each row is a sample with its last target.
        """


def train(peer: str, workload: Workload, folder: Path, steps: int) -> list[dict[str, float]]:
    trainer: Trainer = pkgutil.resolve_name(PEERS[peer].trainer)(folder / "model", workload)
    tokens = torch.from_numpy(np.fromfile(folder / "tokens.bin", np.uint16).astype(np.int64))
    samples = tokens.unfold(0, workload.sequence + 1, workload.sequence)
    metrics = []
    for step, batch in enumerate(samples.split(workload.global_batch)[:steps], start=1):
        start = time.perf_counter()
        loss = trainer.step(batch.split(workload.micro_batch))
        metrics.append({"step": step, "loss": loss, "step_seconds": time.perf_counter() - start})
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--run-dir", type=Path, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    metrics = train(args.peer, WORKLOADS[args.workload], args.folder, args.steps)
    if dist.get_rank() == 0:
        lines = "".join(json.dumps(line) + "\n" for line in metrics)
        (args.run_dir / "metrics.jsonl").write_text(lines)
    dist.barrier()
    os._exit(0)  # over gloo, DDP's destructor can hang at exit, on a thread that wants the GIL


if __name__ == "__main__":
    main()
