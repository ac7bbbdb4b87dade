"""python -m bench.accuracy.local: predicted steps of 2-rank layouts beside measured ones."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from shardwright.compiler import compile_program
from shardwright.compiler.launch import start_in_background
from shardwright.compiler.measure import measure_machine

RANKS, WARM_UP = 2, 2
CONFIG = {
    "model": {"spec": "gpt", "args": {"layers": 4, "hidden": 384, "heads": 6, "context": 256}},
    "train": {"steps": 9, "seq_len": 256, "micro_batch": 2, "global_batch": 8},
}
LAYOUTS = ("dp=2", "dp=2 zero=3", "tp=2", "pp=2")


def measured_seconds(out: Path) -> float:
    log = out.with_suffix(".log")
    if start_in_background(out / "train.py", RANKS, ["--device", "cpu"], log).wait():
        sys.exit(log.read_text())
    lines = (out / "run" / "metrics.jsonl").read_text().splitlines()
    return float(median(json.loads(line)["step_seconds"] for line in lines[WARM_UP:]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Path(folder, "cluster.yaml")
        if (failure := measure_machine(cluster, RANKS, "cpu")) is not None:
            sys.exit(failure)
        print(cluster.read_text())
        print("| layout | measured, s | predicted, s | error |\n|---|---|---|---|")
        for number, layout in enumerate(LAYOUTS):
            settings = [f"parallel.{setting}" for setting in layout.split()]
            settings += [f"cluster={cluster}", f"out={folder}/{number}"]
            compiled = compile_program(CONFIG, settings)
            predicted = compiled.manifest["predicted"]["step_seconds"]
            measured = measured_seconds(compiled.out)
            error = predicted / measured - 1
            print(f"| {layout} | {measured:.3f} | {predicted:.3f} | {error:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
