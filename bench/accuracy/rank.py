"""One rank of `bench.accuracy.local`: `rank.py STEPS SPEEDS.json OUT...`.

Each program runs in a fork of this process, and so does a calibration. They take turns step by
step, so that the machine's drift falls on all alike.
"""

import json
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from bench.turns import given
from bench.turns import train as train_in_turns
from shardwright.compiler.measure.clock import Clock
from shardwright.compiler.measure.probes import start_probes


def calibrate(speeds: Path, turns: Connection) -> None:
    clock = Clock(torch.device("cpu"), given(turns))
    measured = start_probes(clock, int(os.environ["WORLD_SIZE"])).speeds()
    if dist.get_rank() == 0:
        speeds.write_text(json.dumps(measured))
    dist.destroy_process_group()


def train(out: Path, turns: Connection) -> None:
    train_in_turns(out, turns, ["--device", "cpu"])


def main() -> None:
    steps, speeds, *programs = sys.argv[1 : sys.argv.index("--run-dir")]
    forks, started = multiprocessing.get_context("fork"), []
    try:
        for job, path in [(calibrate, speeds), *((train, out) for out in programs)]:
            ours, theirs = forks.Pipe()
            process = forks.Process(target=job, args=[Path(path), theirs])
            process.start()
            theirs.close()
            started.append((process, ours))
            ours.recv()
        for _, turns in int(steps) * started:
            turns.send(True)
            turns.recv()
        for process, turns in started:
            turns.send(False)
            process.join()
    finally:
        for process, _ in started:
            process.kill()


if __name__ == "__main__":
    main()
